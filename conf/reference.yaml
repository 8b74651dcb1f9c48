# The recipe that speed is measured on, with the columns of the forum posts task and of benchmarks/generated_task.py.
# benchmarks/stock_spark.py implements the same recipe, so change both together. See docs/benchmarks.md.
id: row_id
label: discussed
task: binary
text: [title, body]
numeric: [created, is_self, log_score]
categorical: [forum, domain]

folds: {count: 5, holdout: 0}

# Per text column: lower-cased word 1-2-grams hashed to 2**18, TF-IDF, and logistic regression with C = 1.
text_model: {ngrams: 2, hash_bits: 18, punctuation: false, min_df: 1, sublinear: false, C: 1, focus: false, joint: false}

leaves:
  mode: hybrid
  sample: 100000
  blocks:
    - {library: xgboost, trees: 100, depth: 6}
    - {library: lightgbm, trees: 100, leaves: 63}

head: {extras: [], categories: codes}

# XGBoost's own defaults, where leaffold's differ.
booster:
  n_estimators: 200
  max_depth: 6
  learning_rate: 0.1
  subsample: 1
  colsample_bynode: 1
  min_child_weight: 1
  reg_lambda: 1
