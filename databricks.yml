# The nightly job and a stream, as wheel tasks: `databricks bundle deploy`. With `--target serverless`, a notebook on
# serverless GPUs. None has been run on Databricks.
# A stage checks that the one before it had the same settings, so each task repeats them.
bundle:
  name: rec_spark

variables:
  catalog: {default: main}
  schema: {default: default}
  volume: {description: It holds the sources and the workspace., default: "/Volumes/${var.catalog}/${var.schema}/rec_spark"}
  cpu_runtime: {default: 19.x-cpu-ml-scala2.13}
  gpu_runtime: {default: 19.x-gpu-ml-scala2.13}
  cpu_node: {default: i3.2xlarge}
  gpu_node: {default: g5.12xlarge}
  accelerator: {description: The serverless GPUs. GPU_8xH100 gives eight ranks., default: GPU_1xA10}

artifacts:
  rec_spark:
    type: whl
    path: .
    build: python3 -m pip wheel --no-deps --wheel-dir dist .

targets:
  production:
    default: true
    resources:
      jobs:
        nightly:
          name: rec_spark nightly
          schedule: {quartz_cron_expression: "0 0 3 * * ?", timezone_id: UTC}
          max_concurrent_runs: 1
          parameters:
            - {name: as_of, default: ""}  # a day, for a backfill
          job_clusters:
            - job_cluster_key: cpus
              new_cluster:
                spark_version: ${var.cpu_runtime}
                node_type_id: ${var.cpu_node}
                data_security_mode: SINGLE_USER
                num_workers: 4
            - job_cluster_key: gpus
              new_cluster:
                spark_version: ${var.gpu_runtime}
                node_type_id: ${var.gpu_node}
                data_security_mode: SINGLE_USER
                # One rank for each of the workers' GPUs. Ranks start together, so the cluster must not autoscale.
                num_workers: 2
                spark_conf: {spark.task.resource.gpu.amount: "1"}
          tasks:
            - task_key: ingest
              job_cluster_key: cpus
              libraries: &libraries
                - whl: dist/*.whl
                # This is the extra `torch212`, which suits the runtime's own torch. A task's wheel cannot name extras.
                - pypi: {package: "torch==2.12.*"}
                - pypi: {package: "torchrec==1.7.*"}
                - pypi: {package: "fbgemm-gpu==1.7.*"}
              python_wheel_task:
                package_name: rec_spark
                entry_point: task
                parameters:
                  - ingest
                  - ${workspace.file_path}/conf/nightly.yaml
                  - --as-of={{job.parameters.as_of}}
                  - --set=workspace=${var.volume}
                  - --set=data.source=${var.volume}/ratings
                  - "--set=data.joins=[{source: '${var.volume}/movies.csv', key: movieId, static: true}]"
                  - --set=mlflow.model_name=${var.catalog}.${var.schema}.nightly
            - task_key: prepare
              depends_on: [{task_key: ingest}]
              job_cluster_key: cpus
              libraries: *libraries
              python_wheel_task:
                package_name: rec_spark
                entry_point: task
                parameters:
                  - prepare
                  - ${workspace.file_path}/conf/nightly.yaml
                  - --as-of={{job.parameters.as_of}}
                  - --set=workspace=${var.volume}
                  - --set=data.source=${var.volume}/ratings
                  - "--set=data.joins=[{source: '${var.volume}/movies.csv', key: movieId, static: true}]"
                  - --set=mlflow.model_name=${var.catalog}.${var.schema}.nightly
            - task_key: train
              depends_on: [{task_key: prepare}]
              job_cluster_key: gpus
              libraries: *libraries
              python_wheel_task:
                package_name: rec_spark
                entry_point: task
                parameters:
                  - train
                  - ${workspace.file_path}/conf/nightly.yaml
                  - --as-of={{job.parameters.as_of}}
                  - --set=workspace=${var.volume}
                  - --set=data.source=${var.volume}/ratings
                  - "--set=data.joins=[{source: '${var.volume}/movies.csv', key: movieId, static: true}]"
                  - --set=mlflow.model_name=${var.catalog}.${var.schema}.nightly
            - task_key: evaluate
              depends_on: [{task_key: train}]
              job_cluster_key: cpus
              libraries: *libraries
              python_wheel_task:
                package_name: rec_spark
                entry_point: task
                parameters:
                  - evaluate
                  - ${workspace.file_path}/conf/nightly.yaml
                  - --as-of={{job.parameters.as_of}}
                  - --set=workspace=${var.volume}
                  - --set=data.source=${var.volume}/ratings
                  - "--set=data.joins=[{source: '${var.volume}/movies.csv', key: movieId, static: true}]"
                  - --set=mlflow.model_name=${var.catalog}.${var.schema}.nightly
            - task_key: register
              depends_on: [{task_key: evaluate}]
              job_cluster_key: cpus
              libraries: *libraries
              python_wheel_task:
                package_name: rec_spark
                entry_point: task
                parameters:
                  - register
                  - ${workspace.file_path}/conf/nightly.yaml
                  - --as-of={{job.parameters.as_of}}
                  - --set=workspace=${var.volume}
                  - --set=data.source=${var.volume}/ratings
                  - "--set=data.joins=[{source: '${var.volume}/movies.csv', key: movieId, static: true}]"
                  - --set=mlflow.model_name=${var.catalog}.${var.schema}.nightly
            - task_key: recommend
              depends_on: [{task_key: register}]
              job_cluster_key: cpus
              libraries: *libraries
              python_wheel_task:
                package_name: rec_spark
                entry_point: task
                parameters:
                  - recommend
                  - ${workspace.file_path}/conf/nightly.yaml
                  - --arms=champion=0.95,none=0.05
                  - --output=${var.volume}/lists
                  - --partition=day={{job.start_time.iso_date}}
                  - --set=workspace=${var.volume}
                  - --set=data.source=${var.volume}/ratings
                  - "--set=data.joins=[{source: '${var.volume}/movies.csv', key: movieId, static: true}]"
                  - --set=mlflow.model_name=${var.catalog}.${var.schema}.nightly
            - task_key: outcomes
              depends_on: [{task_key: recommend}]
              job_cluster_key: cpus
              libraries: *libraries
              python_wheel_task:
                package_name: rec_spark
                entry_point: task
                parameters:
                  - outcomes
                  - ${workspace.file_path}/conf/nightly.yaml
                  - --lists=${var.volume}/lists
                  - --within=7d
                  - --set=workspace=${var.volume}
                  - --set=data.source=${var.volume}/ratings
                  - "--set=data.joins=[{source: '${var.volume}/movies.csv', key: movieId, static: true}]"
                  - --set=mlflow.model_name=${var.catalog}.${var.schema}.nightly
            - task_key: clean
              depends_on: [{task_key: outcomes}]
              job_cluster_key: cpus
              libraries: *libraries
              python_wheel_task:
                package_name: rec_spark
                entry_point: task
                parameters:
                  - clean
                  - ${workspace.file_path}/conf/nightly.yaml
                  - --set=workspace=${var.volume}
                  - --set=data.source=${var.volume}/ratings
                  - "--set=data.joins=[{source: '${var.volume}/movies.csv', key: movieId, static: true}]"
                  - --set=mlflow.model_name=${var.catalog}.${var.schema}.nightly
        # It needs a model of conf/storefront.yaml, so it starts paused. Databricks restarts it if it ends.
        stream:
          name: rec_spark stream
          continuous: {pause_status: PAUSED}
          tasks:
            - task_key: stream
              new_cluster:
                spark_version: ${var.cpu_runtime}
                node_type_id: ${var.cpu_node}
                data_security_mode: SINGLE_USER
                num_workers: 1
              libraries: *libraries
              python_wheel_task:
                package_name: rec_spark
                entry_point: task
                parameters:
                  - stream
                  - ${workspace.file_path}/conf/storefront.yaml
                  - --output=${var.catalog}.${var.schema}.live_lists
                  - --set=workspace=${var.volume}
                  - --set=data.source=${var.volume}/events
                  - "--set=data.joins=[{source: '${var.volume}/items.csv', key: itemId, static: true}]"
                  - --set=mlflow.model_name=${var.catalog}.${var.schema}.storefront

  # A job on serverless GPUs takes no libraries, so its notebook installs rec_spark from the deployed files.
  serverless:
    resources:
      jobs:
        two_tower:
          name: rec_spark on serverless GPUs
          max_concurrent_runs: 1
          environments:
            - {environment_key: default, spec: {environment_version: "6"}}
          tasks:
            - task_key: train
              environment_key: default
              compute: {hardware_accelerator: "${var.accelerator}"}
              notebook_task:
                notebook_path: notebooks/serverless_two_tower.py
                base_parameters: {catalog: "${var.catalog}", schema: "${var.schema}"}
