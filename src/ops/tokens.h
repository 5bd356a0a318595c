// The operands of `draw_tokens`.
#pragma once

// A row of its settings. A temperature of 0 takes the likeliest token, and a top_k of 0 is none.
// The draw is the first token, by id, at which the kept chances add up to more than DRAW_UNIFORM.
enum { DRAW_TEMPERATURE, DRAW_TOP_K, DRAW_TOP_P, DRAW_MIN_P, DRAW_UNIFORM, DRAW_SETTINGS };

// An outcome that is no id.
enum { NO_TOKEN_LEFT = -1, BAD_LOGITS = -2 };

enum { MOST_TOKENS = 1 << 23 };
