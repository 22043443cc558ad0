"""The stored answers that a repeated sweep asks again although their status is `ok`."""

# An SQL condition on a row of `answers`. Only format 1 stored no raw reply, so an incomplete one is known by its
# effects: a response with only punctuation or that ends at a colon, one that reached a reply limit of that format, or
# a prompt from which every excerpt was dropped. `none` has no replies, and a twin's empty reply is its answer.
INCOMPLETE_REPLY = """(
    raw_reply IS NULL
    AND model_id NOT IN (SELECT id FROM parts WHERE json_extract(detail, '$.kind') IN ('none', 'twin'))
    AND (
        trim(response, ' .,:;*_`#>-"' || char(9, 10, 13, 8230)) = ''
        OR rtrim(response, '*_') LIKE '%:'
        OR coalesce(output_tokens, 0) IN (256, 512)
        OR dropped > 0 AND recalled IS ''
    )
)"""
