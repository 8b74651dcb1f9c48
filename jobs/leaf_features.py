"""`leaffold leaf-features` as a Spark job: ./spark-submit.sh jobs/leaf_features.py --help"""

from leaffold.cli import run_job

if __name__ == "__main__":
    run_job("leaf-features")
