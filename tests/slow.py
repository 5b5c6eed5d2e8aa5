"""What `make test-quick` leaves out, beside the single tests that are marked `slow`."""

from tests import ROOT

SLOW_PATHS = (
    # They start processes, servers or a browser.
    "chaos/",
    "deploy/",
    "end_to_end/",
    "nat/",
    "release/",
    "test_ci.py",
    "coordinator/api/test_eth_protocol.py",
    "coordinator/chores/test_webhooks.py",
    "coordinator/dashboard/test_browser",
    "coordinator/events/test_redis_events.py",
    "coordinator/launchers/test_local.py",
    "coordinator/launchers/test_slurm.py",
    "inferq/cli/test_commands.py",
    "inferq/cli/test_sharing.py",
    "inferq/data/files/test_stores.py",
    "inferq/layers/",
    "inferq/library/test_examples.py",
    "inferq/library/test_processes.py",
    "inferq/library/test_tables.py",
    "inferq/runs/",
    "inferq/test_processes.py",
    "worker/backends/test_precompile.py",
    "worker/backends/test_upstream.py",
    "worker/backends/test_upstream_images.py",
    "worker/tensor_parallel/",
    # They load real models or many families, or compile kernels for other processors.
    "worker/engine/test_engine.py",
    "worker/engine/test_generate_path.py",
    "worker/model/test_adapters.py",
    "worker/model/test_cuda.py",
    "worker/model/test_families.py",
    "worker/model/test_fusion.py",
    "worker/model/test_images.py",
    "worker/model/test_kernels.py",
    "worker/model/quantized/",
    "worker/model/test_pool.py",
    "worker/model/test_mixed_layers.py",
    "worker/pipeline/test_stages.py",
    "worker/requests/test_completions.py",
)


def is_slow_file(item):
    return item.path.relative_to(ROOT / "tests").as_posix().startswith(SLOW_PATHS)


def is_slow(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    on_postgres = not {"postgres", "pgbouncer"}.isdisjoint(
        [*item.fixturenames, *map(str, parameters)]
    )
    return on_postgres or is_slow_file(item)
