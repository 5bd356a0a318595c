// Runs generated kernels a tile at a time, through the vector loops of tile_ops.h. The attributes
// are the code that lua/neap/compile/codegen/cpu.lua prints: the number of sections, where each
// starts, and then the sections. A section is a header, instructions and indices.
#include "core/element.h"
#include "cpu/pool.h"
#include "cpu/tile_ops.h"

// An item of work is a tile of HEIGHT x WIDTH, or with folds a band. The first HOISTED instructions
// give the same for every tile. Places count from the section's start.
typedef struct Section {
  double rows, columns, height, width, span, bands, items, slots, hoisted, length;
} Section;

typedef enum Code {
  CONSTANT,
  INDEX,
  LOAD,
  RANDOM,
  APPLY,
  CAST,
  ID,
  SPREAD,
  REDUCE,
  AIM,  // has the next instruction work in the memory that it will be stored to, if it can
  STORE,
  FOLD
} Code;

typedef enum Shape { ONE, EACH_ROW, EACH_ELEMENT } Shape;

// An instruction's value lies in its slot, or where it was loaded from unless it is `copied`.
// Operands are the numbers of earlier instructions, or -1.
typedef struct Instruction {
  double code, type, shape, slot, operand[3], op, input, number, index, is_copied;
} Instruction;

// Steps along a row are even for `run` columns at a time, or for all if it is 0. `row_stride` is
// negative if steps between rows are not even.
typedef struct Index {
  double run, column_stride, row_stride, sum[];
} Index;

typedef struct Tile {
  const Launch *launch;
  const Section *section;
  const Instruction *code;
  char **values, *slots, *aimed;
  int64_t row, column, height, width, band;
  bool starts_band;
  int64_t bad_id, limit;  // which is 0 until an id is bad
} Tile;

// A sum is a constant, a count, and that many terms. A term is a factor and then ROW, COLUMN, or
// DIGIT with a divisor, a modulus or 0, and a sum.
enum { ROW, COLUMN, DIGIT };

static int64_t evaluate(const double **sum, int64_t row, int64_t column) {
  int64_t total = (int64_t)*(*sum)++;
  for (int terms = (int)*(*sum)++; terms > 0; terms--) {
    int64_t factor = (int64_t)*(*sum)++, kind = (int64_t)*(*sum)++;
    int64_t value = kind == ROW ? row : column;
    if (kind == DIGIT) {
      int64_t divisor = (int64_t)*(*sum)++, modulus = (int64_t)*(*sum)++;
      value = evaluate(sum, row, column) / divisor;
      if (modulus) value %= modulus;
    }
    total += factor * value;
  }
  return total;
}

// Elements of a value that lie evenly in memory.
typedef struct Run {
  int64_t first, count, place, stride;
} Run;

static int64_t width_of(const Tile *t, const Instruction *i) {
  return i->shape == EACH_ELEMENT ? t->width : 1;
}

static int64_t count_of(const Tile *t, const Instruction *i) {
  return i->shape == ONE ? 1 : t->height * width_of(t, i);
}

// The run that starts with element `first`. Its count is 0 past the end.
static Run run_from(const Tile *t, const Instruction *i, int64_t first) {
  const Index *index = (const Index *)((const double *)t->section + (int64_t)i->index);
  int64_t width = width_of(t, i), left = count_of(t, i) - first;
  if (left == 0) return (Run){0};
  int64_t down = first ? first / width : 0, across = first - down * width;
  int64_t row = t->row + down, column = t->column + across, even = (int64_t)index->run;
  const double *sum = index->sum;
  Run run = {first, width - across, evaluate(&sum, row, column), (int64_t)index->column_stride};
  if (even) run.count = smaller(run.count, even - column % even);
  if (width == 1 && index->row_stride >= 0) run.count = left, run.stride = (int64_t)index->row_stride;
  if (!even && index->row_stride == (double)(width * run.stride)) run.count = left;
  return run;
}

#define EACH_RUN(run, t, i) \
  for (Run run = run_from(t, i, 0); (run).count; (run) = run_from(t, i, (run).first + (run).count))

static const char *operand(const Tile *t, const Instruction *i, int k) {
  return i->operand[k] < 0 ? NULL : t->values[(int)i->operand[k]];
}

// Moves a value to or from memory, with each element displaced by its id.
static void move_by_ids(const Tile *t, const Instruction *i, char *value, const int64_t *ids) {
  const Array *a = t->launch->in[(int)i->input];
  const TileOps *ops = tile_ops[(int)i->type];
  int size = dtype_size((DType)i->type);
  EACH_RUN(run, t, i) {
    for (int64_t k = 0; k < run.count; k++) {
      int64_t id = ids[run.first + k], place = run.place + k * run.stride + id * (int64_t)i->number;
      char *element = value + (run.first + k) * size, *data = a->data + place * dtype_size(a->dtype);
      if (i->code == LOAD && id < 0) memset(element, 0, (size_t)size);
      if (i->code == LOAD && id >= 0) ops->read(element, data, a->dtype, 1, 1);
      if (i->code == STORE && id >= 0) ops->write(data, a->dtype, 1, element, 1);
    }
  }
}

// Where a value lies in memory, if it lies there just as in a tile.
static char *as_tile(const Tile *t, const Instruction *i) {
  const Array *a = t->launch->in[(int)i->input];
  if (a->dtype != i->type) return NULL;
  Run run = run_from(t, i, 0);
  bool is_whole = run.count == count_of(t, i) && (run.stride == 1 || run.count == 1);
  return is_whole ? a->data + run.place * dtype_size(a->dtype) : NULL;
}

static void move(const Tile *t, const Instruction *i, char *value) {
  const Array *a = t->launch->in[(int)i->input];
  const TileOps *ops = tile_ops[(int)i->type];
  EACH_RUN(run, t, i) {
    char *part = value + run.first * dtype_size((DType)i->type);
    char *data = a->data + run.place * dtype_size(a->dtype);
    if (i->code == LOAD) ops->read(part, data, a->dtype, run.stride, run.count);
    if (i->code == STORE && data != part) ops->write(data, a->dtype, run.stride, part, run.count);
  }
}

static char *load(const Tile *t, const Instruction *i, char *out) {
  if (operand(t, i, 0)) return move_by_ids(t, i, out, (const int64_t *)operand(t, i, 0)), out;
  char *there = i->is_copied ? NULL : as_tile(t, i);
  return there ? there : (move(t, i, out), out);
}

static void store(const Tile *t, const Instruction *i) {
  char *value = t->values[(int)i->operand[0]];
  const int64_t *ids = (const int64_t *)operand(t, i, 1);
  ids ? move_by_ids(t, i, value, ids) : move(t, i, value);
}

static void fold(const Tile *t, const Instruction *i) {
  int64_t size = dtype_size((DType)i->type), bytes = t->width * size;
  int64_t place = run_from(t, i, 0).place + t->band * (int64_t)i->number;
  char *totals = t->launch->in[(int)i->input]->data + place * size;
  const char *x = operand(t, i, 0);
  if (t->starts_band) memcpy(totals, x, (size_t)bytes);
  for (int64_t row = t->starts_band; row < t->height; row++) {
    tile_ops[(int)i->type]->apply((int)i->op, t->width, totals, totals, x + row * bytes, NULL);
  }
}

static void count_up(const Tile *t, const Instruction *i, int64_t *out) {
  EACH_RUN(run, t, i) {
    for (int64_t k = 0; k < run.count; k++) out[run.first + k] = run.place + k * run.stride;
  }
}

static void draw_words(const Tile *t, const Instruction *i, float *out) {
  Draw draw = draw_open(t->launch->in[(int)i->input]->data, (uint64_t)i->number);
  uint32_t threshold = (uint32_t) * (const int64_t *)operand(t, i, 0);
  EACH_RUN(run, t, i) {
    for (int64_t k = 0, n = run.stride == 1 ? run.count : 1; k < run.count; k += n) {
      tile_ops[FLOAT32]->random(out + run.first + k, draw, run.place + k * run.stride, n, threshold);
    }
  }
}

static void check_ids(Tile *t, const Instruction *i, int64_t *out) {
  const int64_t *ids = (const int64_t *)operand(t, i, 0), limit = (int64_t)i->number;
  for (int64_t k = 0; k < count_of(t, i); k++) {
    bool is_bad = ids[k] < 1 || ids[k] > limit;
    if (is_bad && !t->limit) t->bad_id = ids[k], t->limit = limit;
    out[k] = is_bad ? -1 : ids[k] - 1;
  }
}

// `op` is the dtype to round to.
static void cast(const Tile *t, const Instruction *i, char *out) {
  int from = (int)t->code[(int)i->operand[0]].type;
  const char *x = operand(t, i, 0);
  if (from != i->type) tile_ops[from]->write(out, (DType)i->type, 1, x, count_of(t, i)), x = out;
  if (i->op != i->type) tile_ops[(int)i->type]->round(out, x, (DType)i->op, count_of(t, i));
}

static int64_t slot_bytes(const Section *s) {
  return round_up((int64_t)(s->height * s->width) * (int64_t)sizeof(double), 4096) + 320;
}

static void run_code(Tile *t, int first, int past) {
  for (int at = first; at < past; at++) {
    const Instruction *i = &t->code[at];
    const TileOps *ops = tile_ops[(int)i->type];
    char *out = t->aimed ? t->aimed : t->slots + (int64_t)i->slot * slot_bytes(t->section);
    const char *x = operand(t, i, 0);
    t->aimed = NULL;
    switch ((Code)i->code) {
      case CONSTANT: write_double(out, (DType)i->type, 0, i->number); break;
      case INDEX: count_up(t, i, (int64_t *)out); break;
      case LOAD: out = load(t, i, out); break;
      case RANDOM: draw_words(t, i, (float *)out); break;
      case APPLY:
        ops->apply((int)i->op, count_of(t, i), out, x, operand(t, i, 1), operand(t, i, 2));
        break;
      case CAST: cast(t, i, out); break;
      case ID: check_ids(t, i, (int64_t *)out); break;
      case SPREAD:
        if (t->code[(int)i->operand[0]].shape == ONE) {
          ops->spread(out, x, 1, count_of(t, i));
        } else {
          ops->spread(out, x, t->height, t->width);
        }
        break;
      case REDUCE: ops->reduce((int)i->op, out, x, t->height, t->width); break;
      case AIM: t->aimed = as_tile(t, i); break;
      case STORE: store(t, i); break;
      case FOLD: fold(t, i); break;
    }
    t->values[at] = out;
  }
}

static void run_tile(Tile *t, int64_t row, int64_t past, int64_t column) {
  const Section *s = t->section;
  t->row = row;
  t->column = column;
  t->height = smaller((int64_t)s->height, past - row);
  t->width = smaller((int64_t)s->width, (int64_t)s->columns - column);
  run_code(t, (int)s->hoisted, (int)s->length);
}

static void run_item(Tile *t, int64_t item) {
  const Section *s = t->section;
  int64_t height = (int64_t)s->height, width = (int64_t)s->width;
  int64_t across = ceil_div((int64_t)s->columns, width), span = (int64_t)s->span;
  if (!span) return run_tile(t, item / across * height, (int64_t)s->rows, item % across * width);
  int64_t bands = (int64_t)s->bands, top = item / bands * span;
  int64_t first = top + item % bands * span / bands, past = top + (item % bands + 1) * span / bands;
  t->band = item;
  for (int64_t row = first; row < past; row += height) {
    t->starts_band = row == first;
    for (int64_t k = 0; k < across; k++) run_tile(t, row, past, k * width);
  }
}

static const Section *section_of(const Launch *launch, int i) {
  return (const Section *)(launch->attr + (int64_t)launch->attr[1 + i]);
}

typedef struct Job {
  const Launch *launch;
  int64_t items, cost, scratch_bytes;  // the last for each part
  Tile *failed;                        // the first id that each part found bad
} Job;

static Job job_of(const Launch *launch) {
  Job job = {launch};
  double work = 0;
  for (int i = 0; i < launch->attr[0]; i++) {
    const Section *s = section_of(launch, i);
    int64_t values = round_up((int64_t)s->length * (int64_t)sizeof(char *), 64);
    job.items += (int64_t)s->items;
    job.scratch_bytes = larger(job.scratch_bytes, values + (int64_t)s->slots * slot_bytes(s));
    work += s->rows * s->columns * (1 + (s->length - s->hoisted) / 4);
  }
  job.cost = (int64_t)(work / (double)job.items);
  return job;
}

static void run_range(const void *context, int64_t begin, int64_t end, int part) {
  const Job *job = context;
  char *scratch = job->launch->workspace + part * job->scratch_bytes;
  Tile t = {.launch = job->launch, .values = (char **)scratch};
  for (int i = 0; end > 0; i++) {
    const Section *s = t.section = section_of(job->launch, i);
    int64_t items = (int64_t)s->items;
    if (begin < items) {
      t.code = (const Instruction *)(s + 1);
      t.slots = scratch + round_up((int64_t)s->length * (int64_t)sizeof(char *), 64);
      t.row = t.column = 0;
      t.height = (int64_t)s->height;
      t.width = (int64_t)s->width;
      run_code(&t, 0, (int)s->hoisted);
    }
    for (int64_t item = larger(begin, 0); item < smaller(end, items); item++) run_item(&t, item);
    begin -= items;
    end -= items;
  }
  job->failed[part] = t;
}

static Error generated(const Launch *launch) {
  Tile failed[MAX_PARTS];
  Job job = job_of(launch);
  job.failed = failed;
  int parts = parallel_parts(job.items, job.cost);
  parallel_for(job.items, job.cost, run_range, &job);
  for (const Tile *t = failed; t < failed + parts; t++) {
    if (t->limit) return fault_message(BAD_INDEX, t->bad_id, t->limit);
  }
  return NULL;
}

static size_t generated_workspace(const Launch *launch) {
  Job job = job_of(launch);
  return (size_t)(job.scratch_bytes * parallel_parts(job.items, job.cost));
}

const Kernel generated_kernel = {"generated", generated, generated_workspace};
