"""What a model's tokens cost: the provider's own `prices`, or else the list that genai-prices ships."""

from guildry.spec.models import LLMBinding, Provider

_LISTED_AS = {"gemini": "google", "qwen": "alibaba"}


def cost_of(
    binding: LLMBinding,
    provider: Provider,
    input_tokens: int,
    output_tokens: int,
    cache_read_tokens: int = 0,
    cache_write_tokens: int = 0,
) -> float | None:
    """In US dollars, or None if the model has no price."""
    if price := provider.prices.get(binding.model, provider.prices.get("*")):
        return round((input_tokens * price.input_mtok + output_tokens * price.output_mtok) / 1e6, 12)

    import genai_prices

    usage = genai_prices.Usage(
        input_tokens=max(input_tokens, cache_read_tokens + cache_write_tokens),
        output_tokens=output_tokens,
        cache_read_tokens=cache_read_tokens,
        cache_write_tokens=cache_write_tokens,
    )
    kind = provider.kind_under(binding.provider)
    try:
        if kind == "compatible":
            listed = genai_prices.calc_price(usage, binding.model, provider_api_url=provider.base_url)
        else:
            listed = genai_prices.calc_price(usage, binding.model, provider_id=_LISTED_AS.get(kind, kind))
    except LookupError:
        return None
    return float(listed.total_price)


def unpriced(binding: LLMBinding) -> str:
    return (
        f"{binding.name} has no known price, so `max_cost` can't hold. "
        f"Add it to `providers.{binding.provider}.prices`, or cap tokens instead"
    )
