"""write.py LIBRARY FOLDER: serves the same customers in several ways, and has the library log each to a file."""

import asyncio
import contextlib
import functools
import importlib
import json
import os
import sys
from datetime import UTC, datetime
from pathlib import Path

import provider
from agent import CUSTOMERS, KEY, SYSTEM, on_chat, on_messages, on_responses, stock

URL = provider.start()
FOLDER = Path(sys.argv[2])


def serve(agent, around=contextlib.nullcontext):
    for questions in CUSTOMERS:
        with contextlib.suppress(Exception), around():  # the provider fails the last one
            agent(questions)


def append(name, row):
    with (FOLDER / name).open("a") as file:
        print(json.dumps(row, default=str), file=file)


def openai_agents(client):
    return {
        "chat": functools.partial(on_chat, client.chat.completions.create),
        "responses": functools.partial(on_responses, client.responses.create),
        "stored": functools.partial(on_responses, client.responses.create, stored=True),
    }


def openai_client(**options):
    import openai

    return openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0, **options)


def sdks():
    """What goes over the wire, from a hook of the HTTP client, and the SDKs' own objects."""
    import anthropic
    import openai

    def hooks(name):
        def log(response):
            sent = response.request
            request = {"url": sent.url, "headers": dict(sent.headers), "body": sent.content.decode()}
            answer = {"status_code": response.status_code, "body": json.loads(response.read())}
            append(f"wire_{name}.jsonl", {"request": request, "response": answer})

        return {"event_hooks": {"response": [log]}}

    def logging(name, create):
        def logged(**request):
            response = create(**request)
            append(f"objects_{name}.jsonl", {"request": request, "response": response.model_dump()})
            return response

        return logged

    for name in ("chat", "responses", "stored"):
        serve(openai_agents(openai_client(http_client=openai.DefaultHttpxClient(**hooks(name))))[name])
    http_client = anthropic.DefaultHttpxClient(**hooks("messages"))
    claude = anthropic.Anthropic(base_url=URL, api_key=KEY, max_retries=0, http_client=http_client)
    serve(functools.partial(on_messages, logging("messages", claude.messages.create)))
    serve(functools.partial(on_chat, logging("chat", openai_client().chat.completions.create)))
    serve(functools.partial(on_responses, logging("responses", openai_client().responses.create)))


def lite_llm():
    import litellm
    from litellm.integrations.custom_logger import CustomLogger

    sent, logged = [], []

    class Logger(CustomLogger):
        def log_success_event(self, kwargs, response_obj, start_time, end_time):
            append(f"litellm_{name}.jsonl", kwargs["standard_logging_object"])
            logged.append(kwargs["litellm_call_id"])

        async def async_log_success_event(self, *arguments, **keywords):
            self.log_success_event(*arguments, **keywords)

        log_failure_event = log_success_event

    def waiting(create, **fixed):
        """LiteLLM logs in the background."""

        def call(**request):
            sent.append(id := f"request-{len(sent)}")
            result = create(**request | fixed, api_key=KEY, max_retries=0, litellm_call_id=id)
            while id not in logged:
                loop.run_until_complete(asyncio.sleep(0.01))
            return result

        return call

    def streamed(**request):
        return litellm.stream_chunk_builder(list(litellm.completion(**request, stream=True)))

    def messages(**request):
        return loop.run_until_complete(litellm.anthropic.messages.acreate(**request))

    litellm.callbacks = [Logger()]
    loop = asyncio.new_event_loop()
    on_openai, on_anthropic = {"api_base": f"{URL}/v1"}, {"api_base": URL, "model": "anthropic/claude"}
    agents = {
        "chat": functools.partial(on_chat, waiting(litellm.completion, **on_openai)),
        "stream": functools.partial(on_chat, waiting(streamed, **on_openai)),
        "translated": functools.partial(on_chat, waiting(litellm.completion, **on_anthropic)),
        "responses": functools.partial(on_responses, waiting(litellm.responses, **on_openai)),
        "stored": functools.partial(on_responses, waiting(litellm.responses, **on_openai), stored=True),
        "messages": functools.partial(on_messages, waiting(messages, **on_anthropic)),
    }
    for name in agents:
        serve(agents[name])


@functools.cache
def console(name):
    return (FOLDER / f"console_{name}.json").open("a")


def tracer_provider(name):
    from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SimpleSpanProcessor

    tracing = TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=console(name))))
    tracing.add_span_processor(BatchSpanProcessor(FileSpanExporter(FOLDER / f"otlp_{name}.jsonl")))
    return tracing


def logger_provider(name):
    from opentelemetry.exporter.otlp.json.file._log_exporter import FileLogExporter
    from opentelemetry.sdk._logs import LoggerProvider
    from opentelemetry.sdk._logs.export import ConsoleLogRecordExporter, SimpleLogRecordProcessor

    logs = LoggerProvider()
    for exporter in (ConsoleLogRecordExporter(out=console(name)), FileLogExporter(FOLDER / f"otlp_{name}.jsonl")):
        logs.add_log_record_processor(SimpleLogRecordProcessor(exporter))
    return logs


def instrumented(conventions, **content_by_name):
    """A process can follow only one version of the conventions."""
    from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor

    os.environ["OTEL_SEMCONV_STABILITY_OPT_IN"] = conventions
    for name, content in content_by_name.items():
        os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = content
        tracing = tracer_provider(name)
        OpenAIInstrumentor().instrument(tracer_provider=tracing, logger_provider=logger_provider(name))
        serve(openai_agents(openai_client())["chat"])
        OpenAIInstrumentor().uninstrument()
        tracing.force_flush()


def opentelemetry_1_30():
    instrumented("", v1_30="true", bare="false")


def opentelemetry():
    from pydantic_ai import Agent
    from pydantic_ai.models.instrumented import InstrumentationSettings
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def on_pydantic_ai(questions):
        history = []
        for question in questions:
            history = agent.run_sync(question, message_history=history).all_messages()

    instrumented("gen_ai_latest_experimental", spans="span_only", events="event_only")
    tracing = tracer_provider("pydantic_ai")
    Agent.instrument_all(InstrumentationSettings(tracer_provider=tracing))
    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=f"{URL}/v1", api_key=KEY))
    agent = Agent(model, instructions=SYSTEM, tools=[stock])
    serve(on_pydantic_ai)
    tracing.force_flush()


def langfuse():
    """Only Langfuse's server exports. So what its client sends is put into the types that its API returns."""
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langfuse import Langfuse
    from langfuse.langchain import CallbackHandler
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    def on_langchain(questions):
        agent = create_agent(
            ChatOpenAI(model="gpt-4o", base_url=f"{URL}/v1", api_key=KEY), [stock], system_prompt=SYSTEM
        )
        messages = []
        for question in questions:
            state = {"messages": [*messages, {"role": "user", "content": question}]}
            messages = agent.invoke(state, {"callbacks": [CallbackHandler()]})["messages"]

    def export(name, agent):
        def scored(questions):
            agent(questions)
            client.score_current_trace(name="user-feedback", value=len(questions) - 1, data_type="BOOLEAN")

        serve(scored, lambda: client.start_as_current_observation(name="customer"))
        client.flush()
        for span in exporter.get_finished_spans():
            append(f"langfuse_{name}.jsonl", observation(span))
        exporter.clear()
        while provider.score_batches:
            append(f"scores_{name}.jsonl", provider.score_batches.pop())

    exporter = InMemorySpanExporter()
    client = Langfuse(public_key="pk-lf-1", secret_key=KEY, base_url=URL, span_exporter=exporter)
    export("langchain", on_langchain)
    importlib.import_module("langfuse.openai")  # which patches the openai package
    for name, agent in openai_agents(openai_client()).items():
        export(name, agent)


def observation(span):
    from langfuse.api import ObservationV2

    fields = {key.removeprefix("langfuse.observation."): value for key, value in span.attributes.items()}
    exported = ObservationV2(
        id=f"{span.context.span_id:016x}",
        trace_id=f"{span.context.trace_id:032x}",
        parent_observation_id=span.parent and f"{span.parent.span_id:016x}",
        project_id="shop",
        start_time=datetime.fromtimestamp(span.start_time / 1e9, UTC),
        type=fields["type"].upper(),
        level="ERROR" if not span.status.is_ok else fields.get("level", "DEFAULT"),
        model_parameters=json.loads(fields.get("model.parameters", "{}")),
        **{key: fields.get(key) for key in ("input", "output", "status_message")},
    )
    return json.loads(exported.json())


globals()[sys.argv[1]]()
