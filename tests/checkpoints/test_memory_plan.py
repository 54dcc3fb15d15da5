"""What is kept and what is streamed, for the official files at their real sizes."""

from functools import cache, partial
from itertools import pairwise

import comfy.sampler_helpers
import pytest
import torch
from bench import official
from hypothesis import given
from hypothesis import strategies as st

from qwenbridge import FAMILIES
from qwenbridge.bridge import memory
from qwenbridge.checkpoints.architecture import Denoiser
from qwenbridge.checkpoints.memory import Plan
from qwenbridge.checkpoints.memory_plan import Job, Work, plan_memory, room_to_keep, usual_work
from qwenbridge.loading import loaders
from qwenbridge.models import all_recipes, open_checkpoint
from support import calls
from support.deep import budget_of

DENOISERS = [name for name, file in official.FILES.items() if isinstance(file.architecture, Denoiser)]
SMALLEST_BUDGET = official.BUDGETS[8] * 1e9


@pytest.fixture(scope="module")
def job_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("official")
    return cache(lambda name: Job.sampling(open_checkpoint(official.FILES[name].write(folder))))


@given(st.sampled_from(DENOISERS), st.floats(1e9, 24e9), st.floats(0, 3e9))
def test_as_many_blocks_as_fit_are_kept_and_the_others_spread_evenly(job_of, name, budget, passing):
    job, work = job_of(name), Work(int(passing))
    if (plan := job.fitting(Plan(), work, budget)) is None:
        assert job.least_need(Plan(), work) > budget
        return
    assert job.need(plan, work) <= budget
    if places := [place for place, block in enumerate(job.cycle) if block in plan.streamed]:
        block = max(job.streamed_bytes(Plan(streamed=frozenset([each]))) for each in job.cycle)
        assert room_to_keep(budget) - job.need(plan, work) < 2 * block
        gaps = [later - earlier for earlier, later in pairwise([*places, places[0] + len(job.cycle)])]
        assert max(gaps) - min(gaps) <= 1


@given(st.sampled_from(DENOISERS), st.floats(1e9, 24e9), st.sampled_from(["auto", "none"]))
def test_unasked_it_takes_8_bits_only_from_16_and_only_to_keep_everything(job_of, name, budget, quantize):
    job = job_of(name)
    plan = plan_memory(job, quantize, "auto", budget, partial(usual_work, job.checkpoint.architecture))
    if plan.quantize != "none":
        assert (quantize, official.FILES[name].blocks, plan) == ("auto", "BF16", Plan(quantize="8bit"))
        assert job.weight_bytes(plan) + job.reserve <= budget
        as_stored = job.fitting(Plan(), usual_work(job.checkpoint.architecture, Plan()), budget)
        assert as_stored.streamed or job.weight_bytes(Plan()) + job.reserve > budget


class Admitted(Exception):
    pass


@pytest.mark.parametrize("name", official.FILES)
def test_an_8_gb_mac_admits_each_official_file_unquantised(monkeypatch, models, name):
    """At the usual size, with guidance. Positive and negative share each read."""
    file, admitted = official.FILES[name], []
    family = FAMILIES[file.family]
    path = file.write(models / ("diffusion_models" if name in DENOISERS else "text_encoders") / "official")

    def stop(patcher, *_, **__):
        admitted.append(patcher.module.run.arrangement)
        raise Admitted

    monkeypatch.setattr(comfy.sampler_helpers, "prepare_sampling", stop)
    with budget_of(SMALLEST_BUDGET):
        if name not in DENOISERS:
            encoder = loaders.load_text_encoder(f"official/{path.name}", family, "mlx").cond_stage_model
            encoder.load(encoder.patches)
            patches = 4096 if file.architecture.tower else 0
            memory.admit_encoding(encoder, 512 + patches // 4, patches)
            assert encoder.plan.quantize == "none"
        else:
            model, clip, _ = loaders.load(f"official/{path.name}", engine="mlx")
            side, recipe = (
                family.trained_sizes[0][0],
                next(k for k, each in all_recipes().items() if each.family == family),
            )
            text = [[torch.zeros(1, 512, file.architecture.text_width), {}]]
            prompts = (text, text) if family.encoder else calls.encode(clip)
            with pytest.raises(Admitted):
                calls.sample(model, prompts, calls.empty_latent(side, side), recipe=recipe, cfg=4)
            ((plan, _, overrides, together, _),) = admitted
            # Two of that file's blocks take 1.7 GB, which leaves no room for a second pass to wait.
            assert (plan.quantize, overrides, together) == ("none", {}, 1 if name == "krea2_raw_bf16" else 2)
    path.unlink()


def test_blocks_are_kept_only_while_the_process_has_room_beside_them(job_of):
    job, work = job_of("z_image_turbo_bf16"), Work(10**9)
    for budget in range(5 * 10**9, 15 * 10**9, 10**8):
        assert job.need(job.fitting(Plan(), work, budget), work) <= budget - 300_000_000
    assert job.fitting(Plan(), work, job.least_need(Plan(), work)) == job.smallest(Plan(), work)
