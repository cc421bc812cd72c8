mlflow:
  _target_: lightning.pytorch.loggers.MLFlowLogger
  experiment_name: layerzoo
  tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,sqlite:///mlflow.db}
