import torch
from ignite.engine import Engine, Events
from ignite.metrics import Accuracy
from monai.data import MetaTensor
from monai.engines import SupervisedEvaluator
from monai.handlers import from_engine

from bundle_trainer.training.speed import steps


def test_an_accuracy_without_metadata_is_the_stock_one():
    image = MetaTensor((torch.rand(3, 1, 4, 4, generator=torch.manual_seed(0)) > 0.5).float())
    batch, scores = {"image": image, "label": image.flip(-1)}, []
    for tuned in (False, True):
        accuracy = {"accuracy": Accuracy(from_engine(["pred", "label"]))}
        engine = SupervisedEvaluator("cpu", [batch], torch.nn.ReLU(), key_val_metric=accuracy)
        assert not tuned or steps.score_bare_tensors(engine)
        engine.run()
        scores.append(engine.state.metrics["accuracy"])
    assert 0 < scores[0] == scores[1] < 1


def test_the_last_validation_case_is_let_go_when_the_next_epoch_starts():
    trainer, evaluator, held = Engine(lambda *_: held.append(evaluator.state.output)), Engine(lambda _, x: x), []
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(["volume"]))
    steps.drop_last_validation_case(trainer, evaluator)
    trainer.run([0], max_epochs=2)
    assert held == [None, None] and evaluator.state.output == "volume"
