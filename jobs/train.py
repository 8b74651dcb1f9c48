"""`leaffold train` as a Spark job: ./spark-submit.sh jobs/train.py --help"""

from leaffold.cli import run_job

if __name__ == "__main__":
    run_job("train")
