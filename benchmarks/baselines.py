"""Single-machine baselines, on the columns that conf/reference.yaml names. Each prints one JSON line.

    python benchmarks/baselines.py sklearn|vw [TASK_DIR]   the text stage: five fold models and a final one, per text
    python benchmarks/baselines.py stack [TASK_DIR]        a whole fit: out-of-fold text scores, early-stopped XGBoost
    python benchmarks/baselines.py one-row [TASK_DIR]      one row scored by leaffold, and by the same recipe's stack
    python benchmarks/baselines.py xgboost FIT_DIR         the head, in one process, from a reference fit's features

`vw` needs `pip install vowpalwabbit`. Seconds include reading the table, and exclude imports.
"""

import json
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse
from generated_task import FORUM_POSTS_ROW_COUNT
from harness import REFERENCE_CONFIG, REFERENCE_RECIPE, BenchmarkTask, create_parser, open_task
from joblib import Parallel, delayed
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import cross_val_predict, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from xgboost import XGBClassifier

import leaffold

LABEL = REFERENCE_RECIPE["label"]
TEXT_COLUMNS = REFERENCE_RECIPE["text"]
NUMERIC_COLUMNS = REFERENCE_RECIPE["numeric"]
CATEGORY_COLUMNS = REFERENCE_RECIPE["categorical"]
SCORE_COLUMNS = [f"{name}_score" for name in TEXT_COLUMNS]
FOLD_COUNT = REFERENCE_RECIPE["folds"]["count"]
CORE_COUNT = os.cpu_count()
HASHER = HashingVectorizer(ngram_range=(1, 2), n_features=2**18, alternate_sign=False, norm=None, token_pattern=r"\w+")
OPTIONAL_PACKAGES = {"vw": "vowpalwabbit"}
_LATENCY_TRAIN_ROW_COUNT = 50_000
_LATENCY_CALL_COUNT = 1000

# Takes the texts, labels and fold indices, and returns the out-of-fold probabilities.
type CrossFit = Callable[[pd.Series, np.ndarray, np.ndarray], np.ndarray]


def report_missing_package(baseline: str) -> bool:
    """Print a line and return True if `baseline` needs a package that is not installed."""
    package = OPTIONAL_PACKAGES.get(baseline)
    if package is None or find_spec(package):
        return False
    print(f"Skipped {baseline}: it needs `pip install {package}`.", flush=True)
    return True


def create_liblinear() -> LogisticRegression:
    # The dual solver reaches the same loss several times sooner than the primal one.
    return LogisticRegression(solver="liblinear", dual=True, tol=1.0)


def read_split(path: Path) -> pd.DataFrame:
    return pd.read_parquet(path).fillna(dict.fromkeys(TEXT_COLUMNS, ""))


def compute_text_loss(labels: np.ndarray, scores: pd.DataFrame) -> float:
    """Return the log loss of the out-of-fold `scores`, averaged over the text columns."""
    return float(np.mean([log_loss(labels, scores[name]) for name in scores]))


def measure_text_stage(task: BenchmarkTask, cross_fit: CrossFit) -> dict[str, float]:
    start = time.perf_counter()
    table = pd.read_parquet(task.train_path, columns=[LABEL, *TEXT_COLUMNS])
    labels = table[LABEL].to_numpy()
    folds = np.random.default_rng(0).integers(FOLD_COUNT, size=len(table))
    scores = pd.DataFrame({name: cross_fit(table[name].fillna(""), labels, folds) for name in TEXT_COLUMNS})
    return {"text": time.perf_counter() - start, "text loss": compute_text_loss(labels, scores)}


def cross_fit_sklearn(texts: pd.Series, labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    chunks = np.array_split(texts.to_numpy(), 8 * CORE_COUNT)
    counts = scipy.sparse.vstack(Parallel(CORE_COUNT)(delayed(HASHER.transform)(chunk) for chunk in chunks))
    matrix = TfidfTransformer().fit(counts).transform(counts, copy=False)
    scores = np.empty(len(labels))

    def fit_model(model_index: int) -> None:
        in_fold = folds == model_index
        model = create_liblinear().fit(matrix[~in_fold], labels[~in_fold])
        if model_index < FOLD_COUNT:
            scores[in_fold] = model.predict_proba(matrix[in_fold])[:, 1]

    Parallel(CORE_COUNT, prefer="threads")(delayed(fit_model)(index) for index in range(FOLD_COUNT + 1))
    return scores


def cross_fit_vw(texts: pd.Series, labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """One pass per model. Vowpal Wabbit has no IDF; its adaptive learning rates have a similar effect."""
    lower_case = pc.utf8_lower(pa.array(texts))
    words = pc.replace_substring_regex(lower_case, r"[^\pL\pN]+", " ").to_numpy(zero_copy_only=False)
    labelled_lines = np.where(labels == 1, "1 | ", "-1 | ").astype(object) + words + "\n"
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, str(index)) for index in range(FOLD_COUNT + 1)]
        for index, path in enumerate(paths):
            # A line without a label is only scored.
            unlabelled_lines = "| " + words[folds == index] + "\n"
            path.write_text("".join([*labelled_lines[folds != index], *unlabelled_lines]))
        predictions = Parallel(CORE_COUNT)(delayed(_run_vw)(path) for path in paths)
    scores = np.empty(len(labels))
    for index in range(FOLD_COUNT):
        training_row_count = (folds != index).sum()
        scores[folds == index] = predictions[index][training_row_count:]
    return scores


def _run_vw(path: Path) -> np.ndarray:
    import vowpalwabbit

    options = "--ngram 2 -b 18 --loss_function logistic --link logistic --learning_rate 0.1 --quiet"
    vowpalwabbit.Workspace(f"-d {path} -p {path}.scores {options}").finish()
    return pd.read_csv(f"{path}.scores", header=None)[0].to_numpy()


def measure_stack(task: BenchmarkTask) -> dict[str, float]:
    """The counterpart of the default fit, without leaves. Its seconds include scoring the test rows."""
    start = time.perf_counter()
    train = read_split(task.train_path)
    test = read_split(task.test_path)
    labels = train[LABEL]
    for name in CATEGORY_COLUMNS:
        dtype = pd.concat([train[name], test[name]]).astype("category").dtype
        train[name] = train[name].astype(dtype)
        test[name] = test[name].astype(dtype)
    for name, score_column in zip(TEXT_COLUMNS, SCORE_COLUMNS, strict=True):
        vectorizer = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
        matrix = vectorizer.fit_transform(train[name])
        model = LogisticRegression(max_iter=200)
        train[score_column] = cross_val_predict(model, matrix, labels, cv=FOLD_COUNT, method="predict_proba")[:, 1]
        test[score_column] = model.fit(matrix, labels).predict_proba(vectorizer.transform(test[name]))[:, 1]

    columns = [*NUMERIC_COLUMNS, *CATEGORY_COLUMNS, *SCORE_COLUMNS]
    training, validation = train_test_split(train[[LABEL, *columns]], test_size=0.1, random_state=0)
    head = XGBClassifier(n_estimators=2000, learning_rate=0.05, early_stopping_rounds=50, enable_categorical=True)
    head.fit(training[columns], training[LABEL], eval_set=[(validation[columns], validation[LABEL])], verbose=False)
    auc = roc_auc_score(test[LABEL], head.predict_proba(test[columns])[:, 1])
    return {"fit": time.perf_counter() - start, "auc": auc}


def measure_plain_xgboost(fit_directory: Path) -> dict[str, float]:
    start = time.perf_counter()
    columns = [*NUMERIC_COLUMNS, *CATEGORY_COLUMNS, *SCORE_COLUMNS]
    table = pd.read_parquet(fit_directory / "features", columns=[LABEL, *columns])
    for name in CATEGORY_COLUMNS:
        table[name] = table[name].factorize()[0]
    XGBClassifier(**REFERENCE_RECIPE["booster"]).fit(table[columns].to_numpy("float32"), table[LABEL])
    return {"train": time.perf_counter() - start}


def fit_reference_stack(train: pd.DataFrame) -> Callable[[pd.DataFrame], np.ndarray]:
    """Return the predict function of the reference recipe, built from scikit-learn and XGBoost."""
    text_models = {
        name: make_pipeline(HASHER, TfidfTransformer(), create_liblinear()).fit(train[name], train[LABEL])
        for name in TEXT_COLUMNS
    }
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan).fit(train[CATEGORY_COLUMNS])

    def compute_features(frame: pd.DataFrame) -> np.ndarray:
        scores = [model.predict_proba(frame[name])[:, 1] for name, model in text_models.items()]
        return np.column_stack([frame[NUMERIC_COLUMNS], encoder.transform(frame[CATEGORY_COLUMNS]), *scores])

    head = XGBClassifier(**REFERENCE_RECIPE["booster"]).fit(compute_features(train), train[LABEL])
    return lambda frame: head.predict_proba(compute_features(frame))


def measure_one_row(task: BenchmarkTask) -> dict[str, float]:
    train = read_split(task.train_path)[:_LATENCY_TRAIN_ROW_COUNT]
    test = read_split(task.test_path)[:_LATENCY_CALL_COUNT]
    predictors = {"stack": fit_reference_stack(train), "leaffold": leaffold.fit(train, conf=REFERENCE_CONFIG).predict}
    result = {}
    for name, predict in predictors.items():
        predict(test[:1])
        latencies = []
        for index in range(len(test)):
            row = test[index : index + 1]
            start = time.perf_counter()
            predict(row)
            latencies.append(time.perf_counter() - start)
        result[f"{name} median"] = np.median(latencies)
        result[f"{name} p99"] = np.percentile(latencies, 99)
    return result


TASK_BASELINES = {
    "sklearn": partial(measure_text_stage, cross_fit=cross_fit_sklearn),
    "vw": partial(measure_text_stage, cross_fit=cross_fit_vw),
    "stack": measure_stack,
    "one-row": measure_one_row,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("baseline", choices=[*TASK_BASELINES, "xgboost"])
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("--rows", type=int, default=FORUM_POSTS_ROW_COUNT, help="training rows of the generated task")
    options = parser.parse_args()
    if options.baseline == "xgboost":
        if not options.directory:
            parser.error("xgboost needs FIT_DIR, the output directory of a fit with conf/reference.yaml")
        print(json.dumps(measure_plain_xgboost(options.directory)))
    elif not report_missing_package(options.baseline):
        with open_task(options.directory, options.rows) as task:
            print(json.dumps(TASK_BASELINES[options.baseline](task)))


if __name__ == "__main__":
    main()
