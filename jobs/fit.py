"""`leaffold fit` as a Spark job: ./spark-submit.sh jobs/fit.py --help"""

from leaffold.cli import run_job

if __name__ == "__main__":
    run_job("fit")
