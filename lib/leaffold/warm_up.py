"""A small fit that reduces the start-up time of later ones: python -m leaffold.warm_up

It fills Numba's kernel cache, and writes the classes that Spark loads to a JVM class data sharing archive.
"""

import logging
import tempfile

import leaffold
from leaffold.demo import products
from leaffold.log import log
from leaffold.spark.cluster.private_api import get_jvm_process
from leaffold.spark.cluster.session import create_local_session
from leaffold.spark.cluster.settings import CLASS_ARCHIVE, GC_OPTION


def main() -> None:
    log.setLevel(logging.ERROR)
    CLASS_ARCHIVE.parent.mkdir(parents=True, exist_ok=True)
    temporary_archive = CLASS_ARCHIVE.with_suffix(".partial")
    java_options = f'{GC_OPTION} "-XX:ArchiveClassesAtExit={temporary_archive}" -Xlog:disable'
    spark = create_local_session(**{"spark.driver.extraJavaOptions": java_options})
    worker_count = min(2, spark.sparkContext.defaultParallelism)
    with tempfile.TemporaryDirectory() as output_directory:
        leaffold.fit(products(300), label="category", out=output_directory, workers=worker_count)
    # The JVM writes the archive as it exits, which it does when its standard input closes.
    jvm = get_jvm_process(spark.sparkContext)
    spark.stop()
    jvm.communicate()
    if temporary_archive.exists():
        temporary_archive.replace(CLASS_ARCHIVE)


if __name__ == "__main__":
    main()
