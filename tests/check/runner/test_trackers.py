"""Trackers and uploads reach no server, and the script runs on."""

import http.server
import threading

import pytest

from tests.check.runner.helpers import Check, script, snapshot


@pytest.mark.slow
def test_a_server_hears_nothing():
    heard = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(self.path)
            self.send_error(404)

        do_GET = do_PUT = do_HEAD = do_POST

    script("""
        import huggingface_hub, mlflow, wandb
        os.environ["WANDB_MODE"] = "online"
        wandb.login()
        with wandb.init(project="p", mode="online") as run:
            run.log({"loss": 1})
        mlflow.set_tracking_uri(os.environ["HF_ENDPOINT"])
        mlflow.set_experiment("e")
        with mlflow.start_run():
            mlflow.log_metric("loss", 1)
            mlflow.log_artifact("train.py")
        mlflow.MlflowClient(os.environ["HF_ENDPOINT"]).create_experiment("other")
        name = huggingface_hub.create_repo("model").repo_id
        huggingface_hub.upload_folder(repo_id=name, folder_path=".", run_as_future=True).result()
        huggingface_hub.HfApi().upload_file(path_or_fileobj=b"", path_in_repo="a", repo_id=name)
        print("ran on")
    """)
    before = snapshot()
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        check = Check(
            "train.py",
            HF_ENDPOINT=address,
            HF_HUB_OFFLINE="0",
            WANDB_BASE_URL=address,
            WANDB_ERROR_REPORTING="false",
            MLFLOW_DISABLE_TELEMETRY="true",
        )
        report = check.finish()
        server.shutdown()
    assert "ran on" in check.output, check.errors
    assert heard == [] and snapshot() == before
    assert report["notes"] == ["Nothing was pushed to the Hugging Face Hub. --write allows that."]
