"""The job that keeps the model `auto` trained."""

from explorank.service.engine.service import Service
from explorank.service.settings import SECONDS_PER_DAY
from explorank.service.trainer.supervisor import Trainer


def run_trainer(service: Service) -> float:
    """Supervise the training runs until the job is killed, unless the server has `--no-train`."""
    if service.settings.train:
        Trainer(service).run_forever()
    return SECONDS_PER_DAY
