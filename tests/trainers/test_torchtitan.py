from tests.support.runs import python


def test_the_trainer(check_on_two_ranks, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # Compiling the model would only take time.
    check_on_two_ranks("titan_ranks")


def test_its_graph_under_the_mock_driver(tmp_path):
    python("-m", "tests.support.cudamock", "-m", "tests.trainers.titan_graph", tmp_path)
