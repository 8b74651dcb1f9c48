"""`leaffold text-features` as a Spark job: ./spark-submit.sh jobs/text_features.py --help"""

from leaffold.cli import run_job

if __name__ == "__main__":
    run_job("text-features")
