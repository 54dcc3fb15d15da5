"""The Enhance node in a real server, with a real chat model and with a tiny encoder that recites."""

import json
import uuid
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import websocket
from comfy_server import JobError
from huggingface_hub import snapshot_download
from PIL import Image
from transformers import AutoModelForCausalLM, AutoTokenizer

from qwenbridge.encoders.vocabulary import qwen_vocabulary
from support import tiny
from support.chat_models import NODE_INPUTS, REQUEST, conversation, greedy
from support.graph import Graph

SMOLLM = "SmolLM2-135M-Instruct"
ASKED = replace(REQUEST, prompt="a red fox in the snow", instructions="Describe the scene.", max_tokens=20)
# No token comes twice, since each is chosen by the one before alone. The first ends the chat template.
RECITED = "\n<think>Some x<y thought</think>Swift 社区非常活跃<|im_end|> never"


@pytest.fixture(scope="module")
def smollm(models):
    folder = models / "LLM" / SMOLLM
    files = snapshot_download(f"HuggingFaceTB/{SMOLLM}", allow_patterns=["*.json", "model.safetensors"])
    folder.symlink_to(files, target_is_directory=True)
    return folder


@pytest.fixture(scope="module")
def reciter(models):
    """A Qwen3 whose head answers each token of RECITED with the next."""
    architecture = replace(tiny.QWEN3, decoder=replace(tiny.QWEN3.decoder, depth=3), has_head=True)
    tensors = tiny.weights(architecture)
    table = tensors["model.embed_tokens.weight"].mul_(10)
    for token, following in pairwise(qwen_vocabulary().tokenizer.encode(RECITED).ids):
        tensors["lm_head.weight"][following] = table[token]
    return tiny.save(tensors, models / "text_encoders" / "reciter.safetensors").name


@pytest.fixture
def client(server):
    """A browser's id, and the events that it gets."""
    name = uuid.uuid4().hex
    with closing(websocket.WebSocket()) as socket:
        socket.connect(f"ws://127.0.0.1:{server.port}/ws?clientId={name}", timeout=300, http_no_proxy=["127.0.0.1"])
        yield name, (json.loads(message) for message in iter(socket.recv, "") if isinstance(message, str))


def until(events, *kinds):
    seen = []
    while not seen or seen[-1]["type"] not in (*kinds, "execution_error"):
        seen.append(next(events))
    return seen


def of_type(events, kind):
    return [event["data"] for event in events if event["type"] == kind]


def enhance(graph, **inputs):
    """The node, and previews of its two outputs."""
    node = graph.add("QwenBridgeEnhance", **(NODE_INPUTS | inputs))
    return node, [graph.add("PreviewAny", source=node[output]) for output in (0, 1)]


def encoder(graph, name, engine):
    inputs = {"family": "z_image", "engine": engine, "quantize": "none", "precision": "float32"}
    return graph.add("QwenBridgeTextEncoderLoader", text_encoder_name=name, **inputs)[0]


def test_the_schema_is_what_saved_workflows_expect(server, smollm):
    info = server.get("/object_info/QwenBridgeEnhance")["QwenBridgeEnhance"]
    required = ["prompt", "llm_name", "instructions", "thinking", "max_tokens", "temperature", "seed"]
    assert info["input_order"] == {"required": required, "optional": ["clip", "kept_prompt"]}
    assert info["output_name"] == ["prompt", "reasoning"]
    names = info["input"]["required"]["llm_name"][1]["options"]
    assert names[0] == "none" and SMOLLM in names


def test_a_real_model_streams_what_transformers_generates(server, smollm, client):
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    ids = tokenizer.apply_chat_template(conversation(ASKED), add_generation_prompt=True, return_dict=True)["input_ids"]
    tokens = greedy(AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32), ids, ASKED.max_tokens)
    expected = tokenizer.decode(tokens, skip_special_tokens=True).strip()

    graph, (name, events) = Graph(server), client
    node, previews = enhance(graph, **vars(ASKED), llm_name=SMOLLM)
    graph.outputs = server.run(graph.workflow, client_id=name)
    assert [graph.shown(preview) for preview in previews] == [expected, ""]
    assert graph.outputs[node.id]["qwenbridge_stream"] == [{"prompt": expected, "reasoning": ""}]

    before_the_end = until(events, "executed")
    streamed = of_type(before_the_end, "qwenbridge.stream")
    assert len({event["prompt"] for event in streamed}) >= 10
    assert all(expected.startswith(event["prompt"]) for event in streamed)
    job = of_type(before_the_end, "execution_start")[0]["prompt_id"]
    assert streamed[-1] == {"prompt_id": job, "node": node.id, "prompt": expected, "reasoning": ""}
    assert of_type(before_the_end, "progress")[0]["max"] == ASKED.max_tokens


def test_cancel_ends_the_generation_and_the_next_job_runs(server, smollm, client):
    graph, (name, events) = Graph(server), client
    node, _ = enhance(graph, prompt="Tell a long story.", instructions="Write.", llm_name=SMOLLM, max_tokens=2000)
    job = server.submit(graph.workflow, client_id=name)
    until(events, "qwenbridge.stream")
    server.post("/interrupt", {"prompt_id": job})
    with pytest.raises(JobError, match="interrupted") as error:
        server.wait(job)
    assert error.value.node_type == "QwenBridgeEnhance"
    graph.workflow[node.id]["inputs"]["max_tokens"] = 2
    graph.run()
    assert "cut off after 2 tokens" in graph.shown(node)


@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_a_clip_streams_exact_text_with_its_reasoning_apart(server, reciter, client, engine):
    graph, (name, events) = Graph(server), client
    node, previews = enhance(graph, clip=encoder(graph, reciter, engine), thinking=True, max_tokens=30)
    graph.outputs = server.run(graph.workflow, client_id=name)
    prompt, reasoning = "Swift 社区非常活跃", "Some x<y thought"
    assert [graph.shown(each) for each in (*previews, node)] == [prompt, reasoning, ""]
    streamed = of_type(until(events, "execution_success"), "qwenbridge.stream")
    assert len(streamed) >= 10
    assert all(prompt.startswith(each["prompt"]) and reasoning.startswith(each["reasoning"]) for each in streamed)


def test_generate_text_gives_the_same_with_our_clip_on_either_engine(server, reciter):
    graph, previews = Graph(server), []
    sampling = {"temperature": 0.7, "top_k": 64, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.05, "seed": 3}
    inputs = {"sampling_mode": "on"} | {f"sampling_mode.{key}": value for key, value in sampling.items()}
    for engine in ("mlx", "torch"):
        clip = encoder(graph, reciter, engine)
        text = graph.add("TextGenerate", clip=clip, prompt="Hello", max_length=30, thinking=True, **inputs)
        previews.append(graph.add("PreviewAny", source=text[0]))
    graph.run()
    assert [graph.shown(preview) for preview in previews] == ["<think>Some x<y thought</think>Swift 社区非常活跃"] * 2


def test_unload_models_frees_the_chat_model(server, smollm):
    def loads_during_a_job(seed):
        graph, before = Graph(server), server.log.read_text(errors="replace").count("load ChatModel")
        enhance(graph, llm_name=SMOLLM, max_tokens=1, seed=seed)
        graph.run()
        return server.log.read_text(errors="replace").count("load ChatModel") - before

    loads_during_a_job(1)
    assert loads_during_a_job(2) == 0
    server.post("/free", {"unload_models": True})
    # The flag is read after a job at the latest.
    assert loads_during_a_job(3) + loads_during_a_job(4) == 1


def test_a_name_outside_the_list_is_rejected(server):
    graph = Graph(server)
    enhance(graph, llm_name="../text_encoders")
    with pytest.raises(JobError, match=r"no chat model called \.\./text_encoders"):
        graph.run()


def test_a_kept_prompt_goes_on_exactly_and_needs_no_chat_model(server, reciter):
    graph, kept = Graph(server), " a {red|blue} fox\n"
    clip = encoder(graph, reciter, "torch")
    (loader,) = graph.workflow.values()
    loader["inputs"]["family"] = "hidream_o1"  # it would fail if it ran
    linked = graph.add("PrimitiveString", value=kept)[0]
    previews = [enhance(graph, clip=clip, llm_name="absent", kept_prompt=each)[1][0] for each in (kept, linked)]
    graph.run()
    assert [graph.shown(preview) for preview in previews] == [kept, kept]


def test_each_picture_of_a_queue_has_its_own_text_though_the_node_is_cached(server, reciter):
    """The canvases come with another run's text. The later jobs have the node under other ids."""
    jobs, (one, other) = [], (uuid.uuid4().hex for _ in range(2))
    for number, (prompt, max_tokens) in enumerate([(one, 30), (one, 30), (other, 1), (one, 30)]):
        graph = Graph(server)
        for _ in range(number):
            graph.add("PrimitiveInt", value=0)
        node, _ = enhance(
            graph, clip=encoder(graph, reciter, "mlx"), prompt=prompt, thinking=True, max_tokens=max_tokens
        )
        picture = graph.add("EmptyImage", width=8, height=8, batch_size=1, color=number)
        gated = graph.add("ProbeAfter", value=picture[0], after=node[0])
        saver = graph.add("SaveImage", images=gated[0], filename_prefix="kept")
        canvas = {"extra": {"ds": 1, "qwenbridge_replies": {"99": [{"prompt": "stale", "reasoning": ""}]}}}
        job = server.submit(graph.workflow, extra_data={"extra_pnginfo": {"workflow": canvas}})
        jobs.append((job, node.id, saver.id))
    texts = []
    for job, node_id, saver_id in jobs:
        outputs = server.wait(job)
        saved = json.loads(Image.open(server.saved_file(outputs[saver_id]["images"][0])).text["workflow"])
        assert saved["extra"] == {"ds": 1, "qwenbridge_replies": {node_id: outputs[node_id]["qwenbridge_stream"]}}
        texts.append(outputs[node_id]["qwenbridge_stream"][0]["prompt"])
    assert texts[0] == texts[1] == texts[3] != texts[2]
    assert (
        jobs[1][1]
        in dict(server.get(f"/history/{jobs[1][0]}")[jobs[1][0]]["status"]["messages"])["execution_cached"]["nodes"]
    )
