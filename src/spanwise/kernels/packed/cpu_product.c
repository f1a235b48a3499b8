// `inputs @ matrix.T` on the CPU, for weights that stay as they are stored: full-size or packed, one matrix or experts.
//
// The tokens are sorted into batches that share an expert, and their inputs are turned into words. A thread then takes
// a panel of a matrix's rows for one batch, so the results don't depend on the number of threads.
#include <stdlib.h>

#include "cpu_operands.h"

enum {
    PANEL = TRANSPOSED ? 512 : 48,         // rows
    BATCH = TRANSPOSED ? 32 : 256,         // tokens, at most
    FEW = TRANSPOSED ? BATCH : LANES / 2,  // up to this many tokens aren't worth a tile, which has one in each lane
    ROUND = 2 * BATCH,                     // tokens whose inputs are held as words at once
    DOT_TOKENS = 4,                        // that share one reading of a row
    AHEAD = 6144,                          // bytes of weights that are asked for before they are needed
    DEPTH = 128 / (PARTS * LANES),         // the chunks of a panel that are unpacked at once
    STRIP = 12,                            // the rows whose sums are kept in registers, for one tile of tokens
    PARALLEL_WORK = 1 << 16,               // multiplications
    WIDE_STRIP = LANES == 16 ? (WORD == BYTES ? 6 : 12) : (WORD == BYTES ? 4 : 6),  // like STRIP, for two tiles
};

typedef struct {
    Matrix matrix;
    const char *inputs, *bias;
    char *outputs;
    int64_t chunks;         // in a row
    int64_t top_k;          // tokens that share a row of inputs
    const int64_t *sorted;  // the tokens by expert, or NULL for one matrix
} Product;

typedef struct {
    int64_t expert, first, count;  // its tokens are `sorted[first : first + count]`
    Chunk *words;                  // by token and chunk. For more than FEW, by tile and chunk, with a vector a word
} Batch;

INLINE int64_t token_of(const Product *product, const Batch *batch, int64_t n) {
    return product->sorted ? product->sorted[batch->first + n] : batch->first + n;
}

INLINE int64_t padded(int64_t tokens) { return tokens <= FEW ? tokens : ceil_div(tokens, LANES) * LANES; }

// ---- Inputs and outputs

static void prepare_token(const Product *product, const Batch *batch, int64_t n, Chunk *words, int64_t from,
                          int64_t to) {
    int64_t columns = product->matrix.columns;
    const char *inputs = product->inputs + token_of(product, batch, n) / product->top_k * columns * size_of(DTYPE);
    for (int64_t column = from * CHUNK; column < to * CHUNK; column += CHUNK)
        *words++ = column + CHUNK <= columns ? input_chunk(inputs, column, CHUNK)
                                             : input_chunk(inputs, column, columns - column);
}

// Turns the inputs of a batch into words: up to LANES tokens from `first` on, and the chunks from `from` on.
static void prepare(const Product *product, const Batch *batch, int64_t first, int64_t from) {
    int64_t chunks = product->chunks, to = MIN(from + DEPTH, chunks), count = MIN(batch->count - first, LANES);
    if (batch->count <= FEW) {
        for (int64_t n = first; n < first + count; n++)
            prepare_token(product, batch, n, batch->words + n * chunks + from, from, to);
        return;
    }
    Chunk tokens[LANES][DEPTH];
    for (int n = 0; n < count; n++) prepare_token(product, batch, first + n, tokens[n], from, to);
    memset(tokens + count, 0, (LANES - count) * sizeof *tokens);
    ints *tile = (ints *)(batch->words + first * chunks + from * LANES);
    for (int64_t vector = 0; vector < (to - from) * CHUNK_WORDS / LANES; vector++, tile += LANES) {
        ints square[LANES];
        UNROLL for (int n = 0; n < LANES; n++) square[n] = ((const ints *)tokens[n])[vector];
        deal(square, LANES);
        UNROLL for (int n = 0; n < LANES; n++) tile[n] = square[n];
    }
}

// Writes the results of one token for up to LANES rows.
INLINE void finish(const Product *product, int64_t token, int64_t row, floats sums) {
    int64_t rows = product->matrix.rows;
    if (product->bias) sums += load_some(product->bias, row, DTYPE, rows - row);
    store_some(product->outputs, token * rows + row, DTYPE, sums, rows - row);
}

// ---- Few tokens: dot products along each row, as fast as memory delivers it

INLINE floats add_chunk(floats sums, const Chunk *weights, const Chunk *inputs) {
    if (WORD != BYTES) {
        floats own = {0};
        UNROLL for (int n = 0; n < PARTS; n++) own = multiply_add(own, weights->parts[n], inputs->parts[n]);
        return sums + own;
    }
    ints start = block_start(inputs->offsets[0]), own = begin(start);
    UNROLL for (int n = 0; n < PARTS; n++) own = multiply_add_bytes(own, weights->parts[n], inputs->parts[n]);
    floats sum = block_sum(end(own, start), weights->scales[0], weights->offsets[0], inputs->offsets[0]);
    return sums + sum * inputs->scales[0];
}

INLINE void dot_chunk(floats *sums, Row row, int64_t column, int64_t count, const Chunk *inputs, int64_t chunks,
                      int tokens) {
    UNROLL for (int line = 0; line < bytes_of(CHUNK); line += 64)
        __builtin_prefetch(row.codes + bytes_of(column) + AHEAD + line);
    if (HIGH_BITS) __builtin_prefetch(row.high + ((column + 2 * AHEAD) >> 3) * HIGH_BITS);
    Chunk weights = weight_chunk(row, column, count);
    UNROLL for (int t = 0; t < tokens; t++) sums[t] = add_chunk(sums[t], &weights, inputs + t * chunks);
}

// One row after another, since a processor reads a single stream fastest.
INLINE void dot_rows(float (*results)[PANEL], const Product *product, const Batch *batch, int64_t top, int64_t first,
                     int tokens) {
    const Matrix matrix = product->matrix;
    int64_t chunks = product->chunks, rest = matrix.columns % CHUNK, whole = matrix.columns - rest;
    for (int64_t r = 0; r < MIN(matrix.rows - top, PANEL); r++) {
        Row row = row_of(&matrix, batch->expert, top + r);
        if (GROUP) __builtin_prefetch(row.scales + AHEAD / 4);
        const Chunk *inputs = batch->words + first * chunks;
        floats sums[DOT_TOKENS] = {0};
        for (int64_t column = 0; column < whole; column += CHUNK)
            dot_chunk(sums, row, column, CHUNK, inputs++, chunks, tokens);
        if (rest) dot_chunk(sums, row, whole, rest, inputs, chunks, tokens);
        UNROLL for (int t = 0; t < tokens; t++) results[t][r] = sum_lanes(sums[t]);
    }
}

static void multiply_few(const Product *product, const Batch *batch, int64_t top) {
    for (int64_t first = 0, tokens; first < batch->count; first += tokens) {
        float results[DOT_TOKENS][PANEL] = {0};
        int64_t left = batch->count - first;
        if (left >= DOT_TOKENS) dot_rows(results, product, batch, top, first, tokens = DOT_TOKENS);
        else if (left >= 2) dot_rows(results, product, batch, top, first, tokens = 2);
        else dot_rows(results, product, batch, top, first, tokens = 1);
        for (int t = 0; t < tokens; t++)
            for (int64_t row = 0; row < MIN(product->matrix.rows - top, PANEL); row += LANES)
                finish(product, token_of(product, batch, first + t), top + row, load(results[t], row, FLOAT32));
    }
}

// ---- Many tokens: a piece of the panel is unpacked into the cache, and each of its words multiplies a tile of tokens

typedef struct {
    Chunk chunks[DEPTH];
    char gap[64];  // so that the rows don't compete for the same sets of the cache
} Unpacked;

// A strip of unpacked rows, and the inputs of the same columns.
typedef struct {
    const Unpacked *weights;
    const ints *inputs;
    int64_t columns, tile_stride;  // the latter in vectors
    const char *next;              // the stored rows that will be unpacked in this strip's place, or NULL
    int64_t row_bytes;
} Strip;

INLINE ints weight_word(const Strip *strip, int row, int64_t word) {
    return ((const int32_t *)(strip->weights + row))[word] + (ints){0};
}

INLINE ints input_words(const Strip *strip, int tile, int64_t word) {
    return (strip->inputs + tile * strip->tile_stride)[word];
}

#define EACH_SUM UNROLL for (int r = 0; r < rows; r++) UNROLL for (int t = 0; t < tiles; t++)

INLINE void ask_for_next(const Strip *strip, uint64_t column, int rows) {
    if (!strip->next || column * BITS % 512) return;  // once for each line of the cache
    const char *line = strip->next + bytes_of(column);
    UNROLL for (int r = 0; r < rows; r++) __builtin_prefetch(line + r * strip->row_bytes, 0, 2);
}

INLINE void multiply_numbers(floats (*results)[PANEL], const Strip *strip, int rows, int tiles) {
    int64_t words = CODE == FULL_SIZE ? ceil_div(strip->columns, WORD) : ceil_div(strip->columns, CHUNK) * CHUNK;
    floats sums[STRIP][2] = {0};
    for (int64_t first = 0; first < words; first += LANES) {
        ask_for_next(strip, first * WORD, rows);
        for (int64_t word = first; word < first + LANES; word++)
            EACH_SUM sums[r][t] = multiply_add(sums[r][t], weight_word(strip, r, word), input_words(strip, t, word));
    }
    EACH_SUM results[t][r] += sums[r][t];
}

INLINE void multiply_bytes(floats (*results)[PANEL], const Strip *strip, int rows, int tiles) {
    enum { SCALES = 2 * LANES, OFFSETS = 3 * LANES, AT_ONCE = MIN(2 * BLOCK_LANES, BYTE_STEPS) };
    for (uint64_t column = 0; column < strip->columns; column += BLOCK) {
        ask_for_next(strip, column, rows);
        int64_t block = column / CHUNK * CHUNK_WORDS + column % CHUNK / 8;
        ints totals[STRIP][2], sums[STRIP][2];
        EACH_SUM totals[r][t] = block_start((floats)input_words(strip, t, block + OFFSETS));
        UNROLL for (int first = 0; first < 2 * BLOCK_LANES; first += AT_ONCE) {
            EACH_SUM sums[r][t] = begin(totals[r][t]);
            UNROLL for (int step = first; step < first + AT_ONCE; step++) {
                int64_t word = block + step / 2 + step % 2 * LANES;
                EACH_SUM sums[r][t] =
                    multiply_add_bytes(sums[r][t], weight_word(strip, r, word), input_words(strip, t, word));
            }
            EACH_SUM totals[r][t] = end(sums[r][t], totals[r][t]);
        }
        EACH_SUM {
            floats scales = (floats)weight_word(strip, r, block + SCALES);
            floats offsets = (floats)weight_word(strip, r, block + OFFSETS);
            floats sum = block_sum(totals[r][t], scales, offsets, (floats)input_words(strip, t, block + OFFSETS));
            results[t][r] += sum * (floats)input_words(strip, t, block + SCALES);
        }
    }
}

INLINE void multiply_strips(floats (*results)[PANEL], Strip strip, int64_t height, int rows, int tiles) {
    for (int row = 0; row < height; row += rows) {
        floats (*own)[PANEL] = (floats (*)[PANEL])(results[0] + row);
        if (WORD == BYTES) multiply_bytes(own, &strip, rows, tiles);
        else multiply_numbers(own, &strip, rows, tiles);
        strip.weights += rows;
        if (strip.next) strip.next += rows * strip.row_bytes;
    }
}

static void unpack(Unpacked *panel, const Matrix *matrix, int64_t expert, int64_t top, int64_t from, int64_t to) {
    for (int64_t r = 0; r < PANEL; r++) {
        Row row = row_of(matrix, expert, MIN(top + r, matrix->rows - 1));
        Chunk *chunk = panel[r].chunks;
        int64_t column = from;
        for (; column + CHUNK <= to; column += CHUNK) *chunk++ = weight_chunk(row, column, CHUNK);
        if (column < to) *chunk = weight_chunk(row, column, to - column);
    }
}

static void multiply_many(const Product *product, const Batch *batch, int64_t top) {
    const Matrix *matrix = &product->matrix;
    int64_t tiles = ceil_div(batch->count, LANES), height = MIN(matrix->rows - top, PANEL);
    _Alignas(64) Unpacked panel[PANEL];
    _Alignas(64) floats results[BATCH / LANES][PANEL];
    memset(results, 0, tiles * sizeof *results);
    for (int64_t from = 0; from < matrix->columns; from += DEPTH * CHUNK) {
        int64_t to = MIN(from + DEPTH * CHUNK, matrix->columns);
        unpack(panel, matrix, batch->expert, top, from, to);
        const ints *inputs = (const ints *)(batch->words + from / CHUNK * LANES);
        const char *next = row_of(matrix, batch->expert, top).codes;
        next += to < matrix->columns ? bytes_of(to) : PANEL * row_bytes(matrix);
        Strip strip = {panel, inputs, to - from, product->chunks * CHUNK_WORDS, next, row_bytes(matrix)};
        for (int64_t tile = 0; tile < tiles; tile += 2, strip.inputs += 2 * strip.tile_stride, strip.next = NULL) {
            if (tile + 1 < tiles) multiply_strips(results + tile, strip, height, WIDE_STRIP, 2);
            else multiply_strips(results + tile, strip, height, STRIP, 1);
        }
    }
    for (int64_t tile = 0; tile < tiles; tile++) {
        for (int64_t row = 0; row < height; row += LANES) {
            ints *square = (ints *)(results[tile] + row);
            deal(square, LANES);
            for (int n = 0; n < MIN(batch->count - tile * LANES, LANES); n++)
                finish(product, token_of(product, batch, tile * LANES + n), top + row, (floats)square[n]);
        }
    }
}

// ---- Transposed weights: each input multiplies a stretch of the weights that are stored side by side

static void multiply_transposed(const Product *product, const Batch *batch, int64_t top) {
    enum { AT_ONCE = MAX(LANES, 8) };
    int64_t rows = product->matrix.rows, columns = product->matrix.columns, height = MIN(rows - top, PANEL);
    const char *stored = product->matrix.planes.codes + (batch->expert * columns * rows + top) * size_of(STORED);
    _Alignas(64) floats results[PANEL / LANES][BATCH];
    for (int n = 0; n < PANEL / LANES; n++) memset(results[n], 0, batch->count * sizeof(floats));
    for (int64_t column = 0; column < columns; column += AT_ONCE) {
        float inputs[BATCH][AT_ONCE];  // side by side, since the tokens' own rows may share one set of the cache
        for (int64_t t = 0; t < batch->count; t++)
            memcpy(inputs[t], (const float *)(batch->words + t * product->chunks) + column, sizeof *inputs);
        for (int64_t row = 0; row < height; row += LANES) {
            floats weights[AT_ONCE];
            UNROLL for (int n = 0; n < AT_ONCE; n++) {
                int64_t index = (column + n) * rows + row;
                __builtin_prefetch(stored + (index + AT_ONCE * rows) * size_of(STORED));
                weights[n] = load_up_to(stored, index, STORED, column + n < columns ? height - row : 0);
            }
            for (int64_t t = 0; t < batch->count; t++) {
                floats sums[2] = {results[row / LANES][t]};
                UNROLL for (int n = 0; n < AT_ONCE; n++) sums[n % 2] += weights[n] * inputs[t][n];
                results[row / LANES][t] = sums[0] + sums[1];
            }
        }
    }
    for (int64_t t = 0; t < batch->count; t++)
        for (int64_t row = 0; row < height; row += LANES)
            finish(product, token_of(product, batch, t), top + row, results[row / LANES][t]);
}

// ---- Dividing the work

static void run_round(const Product *product, const Batch *batches, int64_t count, int64_t tokens) {
    int64_t panels = ceil_div(product->matrix.rows, PANEL), pieces = ceil_div(product->chunks, DEPTH);
    int prepares_alone = tokens <= 2;  // which takes less time than the threads would to wait for each other
    for (int64_t n = 0; prepares_alone && n < count * pieces; n++)
        prepare(product, batches + n / pieces, 0, n % pieces * DEPTH);
#pragma omp parallel if (tokens * product->matrix.rows * product->matrix.columns > PARALLEL_WORK)
    {
        if (!prepares_alone) {
#pragma omp for schedule(static, 1)
            for (int64_t n = 0; n < count * pieces; n++)
                for (int64_t first = 0; first < batches[n / pieces].count; first += LANES)
                    prepare(product, batches + n / pieces, first, n % pieces * DEPTH);
        }
#pragma omp for schedule(guided) nowait
        for (int64_t n = 0; n < count * panels; n++) {
            const Batch *batch = batches + n / panels;
            if (TRANSPOSED) multiply_transposed(product, batch, n % panels * PANEL);
            else if (batch->count <= FEW) multiply_few(product, batch, n % panels * PANEL);
            else multiply_many(product, batch, n % panels * PANEL);
        }
    }
}

// Expert `e` has the sorted tokens from `starts[e]` up to `starts[e + 1]`.
static void run(Product product, const int64_t *starts, int64_t experts) {
    product.chunks = ceil_div(product.matrix.columns, CHUNK);
    int64_t room = MIN(2 * starts[experts], ROUND), count = 0, held = 0;  // padding at most doubles a batch
    char *memory = malloc(room * product.chunks * sizeof(Chunk) + 64);
    if (!memory) {
        kernel_error = "there is not enough memory for a product's inputs";
        return;
    }
    Chunk *words = (Chunk *)(memory + -(uintptr_t)memory % 64);
    Batch batches[ROUND];
    for (int64_t expert = 0; expert < experts; expert++) {
        for (int64_t first = starts[expert]; first < starts[expert + 1]; first += BATCH) {
            int64_t tokens = MIN(starts[expert + 1] - first, BATCH);
            if (held + padded(tokens) > room) run_round(&product, batches, count, held), count = held = 0;
            batches[count++] = (Batch){expert, first, tokens, words + held * product.chunks};
            held += padded(tokens);
        }
    }
    run_round(&product, batches, count, held);
    free(memory);
}

// All tensors are contiguous. `inputs` is (tokens, columns), and `outputs` is (tokens, rows).
KERNEL void linear(void *outputs, const void *inputs, int64_t tokens, const void *bias, int64_t rows, int64_t columns,
                   int64_t block_rows, const void *codes, const void *scales, const void *zeros, const void *high,
                   const void *super_scales) {
    Matrix matrix = {{codes, scales, zeros, high, super_scales}, rows, columns, block_rows};
    run((Product){matrix, inputs, bias, outputs, .top_k = 1}, (int64_t[]){0, tokens}, 1);
}

// Row `n` of the outputs is row `n / top_k` of the inputs times the matrix of expert `ids[n]`. It is left as it is
// where that is `experts`, which stands for another rank's.
KERNEL void routed(void *outputs, const void *inputs, int64_t tokens, int64_t top_k, const int64_t *ids,
                   int64_t experts, int64_t rows, int64_t columns, int64_t block_rows, const void *codes,
                   const void *scales, const void *zeros, const void *high, const void *super_scales) {
    int64_t *starts = calloc(experts + 3 + tokens, sizeof *starts);
    if (!starts) kernel_error = "there is not enough memory to sort tokens by expert";
    for (int64_t n = 0; n < tokens; n++)
        if (ids[n] < 0 || ids[n] > experts) kernel_error = "a token chose an expert that the layer doesn't have";
    if (!kernel_error) {
        int64_t *sorted = starts + experts + 3;  // by counting: each start is kept one place late until it is filled
        for (int64_t n = 0; n < tokens; n++) starts[ids[n] + 2]++;
        for (int64_t expert = 0; expert < experts; expert++) starts[expert + 2] += starts[expert + 1];
        for (int64_t n = 0; n < tokens; n++) sorted[starts[ids[n] + 1]++] = n;
        Matrix matrix = {{codes, scales, zeros, high, super_scales}, rows, columns, block_rows};
        run((Product){matrix, inputs, NULL, outputs, .top_k = top_k, .sorted = sorted}, starts, experts);
    }
    free(starts);
}
