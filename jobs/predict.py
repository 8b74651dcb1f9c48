"""`leaffold predict` as a Spark job: ./spark-submit.sh jobs/predict.py --help"""

from leaffold.cli import run_job

if __name__ == "__main__":
    run_job("predict")
