# A Databricks bundle: the leaffold wheel, a fit job and a predict job. See docs/databricks.md.
bundle:
  name: leaffold

variables:
  catalog:
    description: The Unity Catalog catalog of the tables and the volume
    default: main
  schema:
    description: Their schema
  volume:
    description: An existing volume, for the model, the metrics and the report
    default: leaffold
  node_type:
    description: A node type of your cloud; this one is AWS's
    default: i3.2xlarge
  workers:
    description: The number of worker nodes
    default: 2
  cluster:
    description: Fixed in size, since barrier stages do not run with autoscaling
    type: complex
    default:
      spark_version: 17.3.x-cpu-ml-scala2.13
      data_security_mode: SINGLE_USER
      node_type_id: ${var.node_type}
      num_workers: ${var.workers}

artifacts:
  wheel:
    type: whl
    path: .
    build: python3 -m pip wheel --no-deps --wheel-dir dist .

resources:
  jobs:
    fit:
      name: leaffold fit
      max_concurrent_runs: 1
      parameters:
        - { name: data, default: "${var.catalog}.${var.schema}.products" }
        - { name: label, default: clicked }
        - { name: out, default: "${var.catalog}.${var.schema}.leaffold_features" }
        - { name: folder, default: "/Volumes/${var.catalog}/${var.schema}/${var.volume}/fit" }
        - { name: conf, default: "" }
        - { name: set, default: "" }
        - { name: mlflow, default: "" }
        - { name: overwrite, default: "false" }
      tasks:
        - task_key: fit
          new_cluster: ${var.cluster}
          libraries:
            - whl: ./dist/*.whl
          python_wheel_task:
            package_name: leaffold
            entry_point: task
            parameters:
              - fit
              - --data={{job.parameters.data}}
              - --label={{job.parameters.label}}
              - --out={{job.parameters.out}}
              - --folder={{job.parameters.folder}}
              - --conf={{job.parameters.conf}}
              - --set={{job.parameters.set}}
              - --mlflow={{job.parameters.mlflow}}
              - --overwrite={{job.parameters.overwrite}}

    predict:
      name: leaffold predict
      max_concurrent_runs: 1
      parameters:
        - { name: model, default: "/Volumes/${var.catalog}/${var.schema}/${var.volume}/fit/model" }
        - { name: data, default: "${var.catalog}.${var.schema}.new_products" }
        - { name: out, default: "${var.catalog}.${var.schema}.leaffold_scores" }
        - { name: overwrite, default: "false" }
      tasks:
        - task_key: predict
          new_cluster: ${var.cluster}
          libraries:
            - whl: ./dist/*.whl
          python_wheel_task:
            package_name: leaffold
            entry_point: task
            parameters:
              - predict
              - --model={{job.parameters.model}}
              - --data={{job.parameters.data}}
              - --out={{job.parameters.out}}
              - --overwrite={{job.parameters.overwrite}}

# Neither target names a host: the workspace is that of the CLI's profile.
targets:
  dev:
    mode: development
    default: true
    variables:
      schema: leaffold_dev
    presets:
      # A running cluster would keep an older wheel of the same version.
      artifacts_dynamic_version: true

  prod:
    mode: production
    variables:
      schema: leaffold
    workspace:
      root_path: /Workspace/Users/${workspace.current_user.userName}/.bundle/${bundle.name}/${bundle.target}
