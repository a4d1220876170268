import shutil

from graphwright.config.options import Options
from graphwright.protos import service_pb2 as rpc
from graphwright.service import cache, cache_key
from graphwright.service.results import WorkItem
from graphwright.service.transfer import Upload


def ask(server, model, **options):
    return server.stub.Optimize(rpc.OptimizeRequest(model=model, options=options))


def test_only_the_same_complete_work_is_reused(start, model, optimized, tmp_path):
    server = start("--cache", tmp_path / "cache")
    first, second = ask(server, model), ask(server, model, target="portable")
    assert (first.outcome.cached, second.outcome.cached) == (False, True)
    assert first.model == second.model == optimized
    assert first.outcome.report == second.outcome.report
    assert (server.metric("cache_hits_total"), server.metric("cache_misses_total")) == (1, 1)

    assert not ask(server, optimized).outcome.cached
    brief = server.stub.Optimize(rpc.OptimizeRequest(model=model, omit_costs=True)).outcome
    assert not brief.cached
    assert first.outcome.report.HasField("cost_after")
    assert not brief.report.HasField("cost_after")
    assert not ask(server, model, exact=True).outcome.cached
    assert not ask(server, model, config={"constant_folding": "OFF"}).outcome.cached
    for _ in range(2):
        assert not ask(server, model, config={"optimizers": ["fail"]}).outcome.cached


def test_it_survives_a_crash_and_damage(start, model, optimized, tmp_path):
    folder = tmp_path / "cache"
    server = start("--cache", folder)
    ask(server, model)
    server.process.kill()
    [entry] = folder.iterdir()
    (folder / f"{'0' * 32}.draft").write_text("half")
    (folder / "notes.txt").write_text("not the cache's")

    server = start("--cache", folder)
    assert set(folder.iterdir()) == {entry, folder / "notes.txt"}
    assert ask(server, model).outcome.cached
    whole = entry.read_bytes()
    for damaged in b"", whole[:-1], whole[:-100] + b"?" + whole[-99:]:
        entry.write_bytes(damaged)
        response = ask(server, model)
        assert (response.outcome.cached, response.model) == (False, optimized)
    assert ask(server, model).outcome.cached

    shutil.rmtree(folder)
    assert ask(server, model).model == optimized
    assert "cache_error" in server.events("request")[-1]


def test_the_least_recently_used_result_goes(start, model, optimized, tmp_path):
    limit = 3 * len(optimized)  # Each entry has a report too, so two fit.
    server = start("--cache", tmp_path / "cache", "--cache-size", limit)
    hits = [ask(server, model, fold_limit=n).outcome.cached for n in (9001, 9002, 9001, 9003, 9001)]
    assert hits == [False, False, True, False, True]
    assert not ask(server, model, fold_limit=9002).outcome.cached
    stored = sum(path.stat().st_size for path in (tmp_path / "cache").iterdir())
    assert server.metric("cache_bytes") == stored <= limit


def test_the_key_follows_the_installed_software(tmp_path, site, monkeypatch):
    def key():
        upload = Upload(tmp_path / "graph", False, {}, 0)
        return cache.Cache(tmp_path, 0, cache_key.installed_software()).key(
            WorkItem(upload, Options(), omit_costs=False)
        )

    (tmp_path / "graph").touch()
    keys = [key(), key()]
    monkeypatch.setattr(cache_key, "VERSION", "another")
    keys.append(key())
    monkeypatch.syspath_prepend(site)
    assert keys[0] == keys[1]
    assert len({*keys, key()}) == 3
