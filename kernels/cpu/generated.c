// Runs generated kernels a tile at a time, through the vector loops of tile_ops.h. The attributes
// are the code that lua/neap/compile/codegen/cpu.lua prints: the number of sections, where each
// starts, and then the sections. A section is a header, instructions and indices.
#include "cpu/generated.h"

#include "core/element.h"
#include "cpu/pool.h"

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
  APPLY_BY_ROW,  // its second operand has one value a row, and comes first if `number` says so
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

// Steps along each axis are even for a run of so many, or for all if that is 0.
typedef struct Index {
  double row_run, row_stride, column_run, column_stride, sum[];
} Index;

typedef struct BadId {
  int64_t id, limit;  // which is 0 until an id is bad
} BadId;

typedef struct Tile {
  const Launch *launch;
  const Section *section;
  const Instruction *code;
  char **values, *slots, *aimed;
  int64_t row, column, height, width, band, slot_bytes;
  bool starts_band;
  Block hole;  // stands for the input that is absent, from this place on
  int64_t hole_place;
  BadId bad;
} Tile;

// A sum is a constant, a count, and that many terms. A term is a factor and then ROW, COLUMN, or
// DIGIT with a divisor, a modulus or 0, and a sum.
enum { ROW, COLUMN, DIGIT };

static int64_t evaluate(const double **sum, int64_t row, int64_t column) {
  int64_t total = (int64_t) * (*sum)++;
  for (int terms = (int)*(*sum)++; terms > 0; terms--) {
    int64_t factor = (int64_t) * (*sum)++, kind = (int64_t) * (*sum)++;
    int64_t value = kind == ROW ? row : column;
    if (kind == DIGIT) {
      int64_t divisor = (int64_t) * (*sum)++, modulus = (int64_t) * (*sum)++;
      value = evaluate(sum, row, column) / divisor;
      if (modulus) value %= modulus;
    }
    total += factor * value;
  }
  return total;
}

// Elements of a value that lie evenly in memory: part of a row, or whole ones.
typedef struct Run {
  int64_t first, place;
  Block block;
} Run;

static int64_t width_of(const Tile *t, const Instruction *i) {
  return i->shape == EACH_ELEMENT ? t->width : 1;
}

static int64_t count_of(const Tile *t, const Instruction *i) {
  return i->shape == ONE ? 1 : t->height * width_of(t, i);
}

// The run that starts with element `first`. It has no rows past the end.
static Run run_from(const Tile *t, const Instruction *i, int64_t first) {
  const Index *index = (const Index *)((const double *)t->section + (int64_t)i->index);
  int64_t width = width_of(t, i), height = i->shape == ONE ? 1 : t->height;
  if (first == width * height) return (Run){0};
  int64_t down = first ? first / width : 0, across = first - down * width;
  int64_t row = t->row + down, column = t->column + across;
  int64_t row_run = (int64_t)index->row_run, column_run = (int64_t)index->column_run;
  const double *sum = index->sum;
  Block b = {NULL,
             NO_DTYPE,
             height - down,
             width - across,
             (int64_t)index->row_stride,
             (int64_t)index->column_stride};
  if (row_run) b.rows = smaller(b.rows, row_run - row % row_run);
  if (column_run) b.rows = 1, b.width = smaller(b.width, column_run - column % column_run);
  if (b.width == 1) b.stride = b.row_stride;
  if (b.row_stride == b.width * b.stride) b.width *= b.rows, b.rows = 1;
  Run run = {first, evaluate(&sum, row, column), b};
  if (i->code != INDEX) {
    const Array *a = t->launch->in[(int)i->input];
    run.block.dtype = a ? a->dtype : t->hole.dtype;
    int64_t bytes = (a ? run.place : run.place - t->hole_place) * dtype_size(run.block.dtype);
    run.block.data = (a ? a->data : t->hole.data) + bytes;
  }
  return run;
}

#define EACH_RUN(run, t, i)                           \
  for (Run run = run_from(t, i, 0); (run).block.rows; \
       (run) = run_from(t, i, (run).first + (run).block.rows * (run).block.width))

// How far element `k` of a run is from its first.
static int64_t distance(Block b, int64_t k) {
  return k / b.width * b.row_stride + k % b.width * b.stride;
}

static const char *operand(const Tile *t, const Instruction *i, int k) {
  return i->operand[k] < 0 ? NULL : t->values[(int)i->operand[k]];
}

// Moves a value to or from memory, with each element displaced by its id.
static void move_by_ids(const Tile *t, const Instruction *i, char *value, const int64_t *ids) {
  const TileOps *ops = tile_ops[(int)i->type];
  int size = dtype_size((DType)i->type);
  EACH_RUN(run, t, i) {
    for (int64_t k = 0; k < run.block.rows * run.block.width; k++) {
      int64_t id = ids[run.first + k], away = distance(run.block, k) + id * (int64_t)i->number;
      Block one = {
          run.block.data + away * dtype_size(run.block.dtype), run.block.dtype, 1, 1, 1, 1};
      char *element = value + (run.first + k) * size;
      if (i->code == LOAD && id < 0) memset(element, 0, (size_t)size);
      if (i->code == LOAD && id >= 0) ops->read(element, one);
      if (i->code == STORE && id >= 0) ops->write(one, element);
    }
  }
}

// Where a value lies in memory, if it lies there just as in a tile.
static char *as_tile(const Tile *t, const Instruction *i) {
  Block b = run_from(t, i, 0).block;
  return b.dtype == i->type && b.width == count_of(t, i) && (b.stride == 1 || b.width == 1) ? b.data
                                                                                            : NULL;
}

static void move(const Tile *t, const Instruction *i, char *value) {
  const TileOps *ops = tile_ops[(int)i->type];
  EACH_RUN(run, t, i) {
    char *part = value + run.first * dtype_size((DType)i->type);
    if (i->code == LOAD) ops->read(part, run.block);
    if (i->code == STORE && run.block.data != part) ops->write(run.block, part);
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
  int64_t size = dtype_size((DType)i->type), bytes = t->width * size, done = t->starts_band;
  char *totals = run_from(t, i, 0).block.data + t->band * (int64_t)i->number * size;
  const char *x = operand(t, i, 0);
  if (t->starts_band) memcpy(totals, x, (size_t)bytes);
  tile_ops[(int)i->type]->fold((int)i->op, totals, x + done * bytes, t->height - done, t->width);
}

static void count_up(const Tile *t, const Instruction *i, int64_t *out) {
  EACH_RUN(run, t, i) {
    for (int64_t r = 0, *to = out + run.first; r < run.block.rows; r++) {
      for (int64_t k = 0; k < run.block.width; k++)
        *to++ = run.place + r * run.block.row_stride + k * run.block.stride;
    }
  }
}

static void draw_words(const Tile *t, const Instruction *i, float *out) {
  Draw draw = draw_open(t->launch->in[(int)i->input]->data, (uint64_t)i->number);
  uint32_t threshold = (uint32_t)(*(const int64_t *)operand(t, i, 0));
  EACH_RUN(run, t, i) {
    Block b = run.block;
    for (int64_t k = 0, n = b.stride == 1 ? b.width : 1; k < b.rows * b.width; k += n) {
      tile_ops[FLOAT32]->random(out + run.first + k, draw, run.place + distance(b, k), n,
                                threshold);
    }
  }
}

static void check_ids(Tile *t, const Instruction *i, int64_t *out) {
  const int64_t *ids = (const int64_t *)operand(t, i, 0), limit = (int64_t)i->number;
  for (int64_t k = 0; k < count_of(t, i); k++) {
    bool is_bad = ids[k] < 1 || ids[k] > limit;
    if (is_bad && !t->bad.limit) t->bad = (BadId){ids[k], limit};
    out[k] = is_bad ? -1 : ids[k] - 1;
  }
}

// `op` is the dtype to round to.
static void cast(const Tile *t, const Instruction *i, char *out) {
  int from = (int)t->code[(int)i->operand[0]].type;
  const char *x = operand(t, i, 0);
  if (from != i->type) {
    tile_ops[from]->write((Block){out, (DType)i->type, 1, count_of(t, i), 0, 1}, x);
    x = out;
  }
  if (i->op != i->type) tile_ops[(int)i->type]->round(out, x, (DType)i->op, count_of(t, i));
}

static int64_t rows_of_operand(const Tile *t, const Instruction *i, int k) {
  return t->code[(int)i->operand[k]].shape == ONE ? 1 : t->height;
}

static int64_t slot_bytes(const Section *s) {
  return round_up((int64_t)(s->height * s->width) * (int64_t)sizeof(double), 4096) + 320;
}

static void run_code(Tile *t, int first, int past) {
  for (int at = first; at < past; at++) {
    const Instruction *i = &t->code[at];
    const TileOps *ops = tile_ops[(int)i->type];
    char *out = t->aimed ? t->aimed : t->slots + (int64_t)i->slot * t->slot_bytes;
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
      case APPLY_BY_ROW: {
        int64_t rows = rows_of_operand(t, i, 1);
        ops->apply_by_row((int)i->op, i->number != 0, out, x, operand(t, i, 1), rows,
                          rows > 1 ? t->width : count_of(t, i));
        break;
      }
      case SPREAD: {
        int64_t rows = rows_of_operand(t, i, 0);
        ops->spread(out, x, rows, rows > 1 ? t->width : count_of(t, i));
        break;
      }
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

static int64_t values_bytes(const Section *s) {
  return round_up((int64_t)s->length * (int64_t)sizeof(char *), 64);
}

int64_t section_scratch(const double *section) {
  const Section *s = (const Section *)section;
  return values_bytes(s) + (int64_t)s->slots * slot_bytes(s);
}

// Lays out the scratch memory, which starts with the values, and runs the hoisted instructions.
static void open_section(Tile *t, const Section *s) {
  t->section = s;
  t->code = (const Instruction *)(s + 1);
  t->slots = (char *)t->values + values_bytes(s);
  t->slot_bytes = slot_bytes(s);
  t->row = t->column = 0;
  t->height = (int64_t)s->height;
  t->width = (int64_t)s->width;
  run_code(t, 0, (int)s->hoisted);
}

void section_fill(const Launch *launch, const double *section, char *scratch, int64_t row,
                  int64_t column, Block to) {
  Tile t = {.launch = launch, .values = (char **)scratch, .hole = to};
  t.hole_place = row * to.row_stride + column;
  open_section(&t, (const Section *)section);
  for (int64_t top = row; top < row + to.rows; top += (int64_t)t.section->height) {
    run_tile(&t, top, row + to.rows, column);
  }
}

static const Section *section_of(const Launch *launch, int i) {
  return (const Section *)(launch->attr + (int64_t)launch->attr[1 + i]);
}

typedef struct Job {
  const Launch *launch;
  int64_t items, cost, scratch_bytes;  // the last for each part
  BadId *failed;                       // the first that each part found
} Job;

static Job job_of(const Launch *launch) {
  Job job = {launch};
  double work = 0;
  for (int i = 0; i < launch->attr[0]; i++) {
    const Section *s = section_of(launch, i);
    job.items += (int64_t)s->items;
    job.scratch_bytes = larger(job.scratch_bytes, section_scratch((const double *)s));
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
    const Section *s = section_of(job->launch, i);
    int64_t items = (int64_t)s->items;
    if (begin < items) open_section(&t, s);
    for (int64_t item = larger(begin, 0); item < smaller(end, items); item++) run_item(&t, item);
    begin -= items;
    end -= items;
  }
  job->failed[part] = t.bad;
}

static Error generated(const Launch *launch) {
  BadId failed[MAX_PARTS];
  Job job = job_of(launch);
  job.failed = failed;
  int parts = parallel_parts(job.items, job.cost);
  parallel_for(job.items, job.cost, run_range, &job);
  for (const BadId *bad = failed; bad < failed + parts; bad++) {
    if (bad->limit) return fault_message(BAD_INDEX, bad->id, bad->limit);
  }
  return NULL;
}

static size_t generated_workspace(const Launch *launch) {
  Job job = job_of(launch);
  return (size_t)(job.scratch_bytes * parallel_parts(job.items, job.cost));
}

const Kernel generated_kernel = {"generated", generated, generated_workspace};
