# Also MLflow: at MLFLOW_TRACKING_URI, or else in the working directory.
name: mlflow
