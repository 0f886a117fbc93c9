"""Talks to providers through pydantic-ai. Importing this takes over a second, so it is done on first use."""

import os
from typing import Any, cast

import httpx2
from pydantic_ai import direct, exceptions
from pydantic_ai import messages as parts
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from guildry.llm.errors import KeyRefused, ModelError, ModelRequestRefused, ModelUnavailable
from guildry.llm.exchange import Answer, OnText, Request, ToolCall, Turn
from guildry.llm.http_pools import PooledClient
from guildry.spec.models import LLMBinding, Provider

_OLLAMA_URL = "http://127.0.0.1:11434/v1"
_SAME_NAME = ("temperature", "top_p", "max_tokens", "stop_sequences", "parallel_tool_calls")
_WORTH_RETRYING = (408, 409, 425, 429)
_LONGEST_CAUSE = 1000


class ProviderBackend:
    def __init__(self, binding: LLMBinding, provider: Provider, key: str | None) -> None:
        self._name = binding.name
        self._kind = provider.kind_under(binding.provider)
        self._key = key
        self._http = PooledClient(provider.timeout_s)
        self._model = _model_of(self._kind, binding, provider.base_url, key, self._http)
        # The delivery loop is the one layer that retries.
        self._fixed: dict[str, Any] = {"timeout": provider.timeout_s}
        if self._kind == "gemini":
            self._fixed["max_retries"] = 0
        else:  # as a setting, it would make pydantic-ai copy the SDK's client for each call
            cast(Any, self._model).client.max_retries = 0

    async def close(self) -> None:
        await self._http.aclose()

    async def ask(self, request: Request, on_text: OnText | None) -> Answer:
        tools = [
            ToolDefinition(
                name=each.name,
                description=each.description,
                parameters_json_schema=each.parameters,
                strict=False,
            )
            for each in request.tools
        ]
        options: dict[str, Any] = {
            "model_settings": self._settings(request),
            "model_request_parameters": ModelRequestParameters(function_tools=tools),
            "instrument": False,
        }
        history = _history(request.turns)
        try:
            async with self._http.one_call():
                if on_text is None:
                    return _answer(await direct.model_request(self._model, history, **options))
                async with direct.model_request_stream(self._model, history, **options) as stream:
                    async for event in stream:
                        if text := _text_of(event):
                            await on_text(text)
                    return _answer(stream.get())
        except (exceptions.AgentRunError, exceptions.UserError, httpx2.HTTPError) as error:
            # Without its cause, whose text may quote the key.
            raise self._classified(error) from None

    def _settings(self, request: Request) -> ModelSettings:
        wanted = request.settings
        settings = self._fixed | {name: wanted[name] for name in _SAME_NAME if name in wanted}
        if "reasoning_effort" in wanted:
            settings["thinking"] = wanted["reasoning_effort"]
        if request.tools and (choice := wanted.get("tool_choice")):
            settings["tool_choice"] = choice if choice in ("auto", "none", "required") else [choice]
        if self._kind == "anthropic" and wanted.keys() & {"temperature", "top_p", "top_k"}:
            settings["extra_headers"] = {"anthropic-version": "2023-06-01"}  # later ones refuse these
        if self._kind in ("anthropic", "gemini"):
            return cast(
                ModelSettings, settings | {name: wanted[name] for name in ("top_k",) if name in wanted}
            )
        body: dict[str, Any] = {name: wanted[name] for name in ("top_k", "response_format") if name in wanted}
        if self._kind in ("compatible", "ollama", "qwen") and "thinking" in settings:
            body["reasoning_effort"] = settings.pop("thinking")  # pydantic-ai drops it for an unknown model
        if request.wants_object and not request.tools and self._kind != "compatible":
            body.setdefault("response_format", {"type": "json_object"})
        return cast(ModelSettings, settings | ({"extra_body": body} if body else {}))

    def _classified(self, error: Exception) -> ModelError:
        status = getattr(error, "status_code", None)
        cause = (
            f"HTTP {status}: {getattr(error, 'body', '')}" if status else str(error) or type(error).__name__
        )
        if status is None and isinstance(error, exceptions.ModelConnectionError):
            cause += f" ({self._model.base_url})"
        if self._key:
            cause = cause.replace(self._key, "[key]")
        cause = f"{self._name}: {cause[:_LONGEST_CAUSE]}"
        if status == 401 or isinstance(error, exceptions.ModelAuthenticationError):
            # Providers quote part of a refused key, so the body is left out.
            return KeyRefused("KeyRefused", f"{self._name}: the provider refused the API key (HTTP {status})")
        if status == 402 or isinstance(error, exceptions.ModelQuotaExceededError):
            return KeyRefused("QuotaExhausted", cause)
        refused = (exceptions.UserError, exceptions.ContentFilterError, exceptions.ModelRequestRejectedError)
        if isinstance(error, refused) or (status and 400 <= status < 500 and status not in _WORTH_RETRYING):
            return ModelRequestRefused(cause)
        return ModelUnavailable(cause, getattr(error, "retry_after", None))


def _model_of(
    kind: str, binding: LLMBinding, url: str | None, key: str | None, http: httpx2.AsyncClient
) -> Model:
    """Each SDK is imported only by the agents that use it."""
    # Always a key of ours, or an SDK would send the one in its own variable to whatever `url` is.
    access: dict[str, Any] = {"base_url": url, "api_key": key or "none", "http_client": http}
    if kind == "anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        return AnthropicModel(binding.model, provider=AnthropicProvider(**access))
    if kind == "gemini":
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        return GoogleModel(binding.model, provider=GoogleProvider(**access))

    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.profiles.openai import OpenAIModelProfile
    from pydantic_ai.providers import alibaba, deepseek, ollama, openai, openai_compatible

    # A stream that just stops would otherwise pass for a whole answer.
    profile = OpenAIModelProfile(openai_chat_streaming_requires_finish_reason=True)
    if kind != "openai":
        profile["openai_chat_supports_max_completion_tokens"] = False  # many servers ignore the newer name
    if kind == "ollama":
        access["base_url"] = url or os.environ.get("OLLAMA_BASE_URL") or _OLLAMA_URL
    known = {
        "openai": openai.OpenAIProvider,
        "deepseek": deepseek.DeepSeekProvider,
        "qwen": alibaba.AlibabaProvider,
        "ollama": ollama.OllamaProvider,
    }
    if kind in known:
        return OpenAIChatModel(binding.model, provider=known[kind](**access), profile=profile)
    compatible = openai_compatible.OpenAICompatibleProvider(binding.provider, **access)
    return OpenAIChatModel(binding.model, provider=compatible, profile=profile)


def _history(turns: list[Turn]) -> list[parts.ModelMessage]:
    history: list[parts.ModelMessage] = []
    for turn in turns:
        if turn.role == "assistant":
            history.append(_response(turn))
        elif history and isinstance(last := history[-1], parts.ModelRequest):
            last.parts = [*last.parts, _request_part(turn)]
        else:
            history.append(parts.ModelRequest([_request_part(turn)]))
    return history


def _request_part(turn: Turn) -> parts.ModelRequestPart:
    if turn.answers is not None:
        return parts.ToolReturnPart(turn.answers.name, turn.content, turn.answers.id)
    return (
        parts.SystemPromptPart(turn.content) if turn.role == "system" else parts.UserPromptPart(turn.content)
    )


def _response(turn: Turn) -> parts.ModelMessage:
    if turn.native is not None:
        return parts.ModelMessagesTypeAdapter.validate_python(turn.native)[0]
    calls = [parts.ToolCallPart(call.name, call.arguments, call.id) for call in turn.tool_calls]
    return parts.ModelResponse([*([parts.TextPart(turn.content)] if turn.content else []), *calls])


def _text_of(event: object) -> str:
    if isinstance(event, parts.PartStartEvent) and isinstance(event.part, parts.TextPart):
        return event.part.content
    if isinstance(event, parts.PartDeltaEvent) and isinstance(event.delta, parts.TextPartDelta):
        return event.delta.content_delta
    return ""


def _answer(response: parts.ModelResponse) -> Answer:
    text = "".join(part.content for part in response.parts if isinstance(part, parts.TextPart))
    calls = [
        ToolCall(
            call.tool_call_id,
            call.tool_name,
            call.args if isinstance(call.args, str) else call.args_as_json_str(),
        )
        for call in response.tool_calls
    ]
    # Half a surrogate pair, which JSON allows, could be neither stored nor sent on.
    turn = Turn("assistant", text.encode(errors="replace").decode(), calls)
    if calls and any(
        isinstance(part, parts.ThinkingPart) or part.provider_details for part in response.parts
    ):
        turn.native = parts.ModelMessagesTypeAdapter.dump_python([response], mode="json")
    usage = response.usage
    return Answer(
        turn,
        usage.input_tokens,
        usage.output_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        response.finish_reason,
    )
