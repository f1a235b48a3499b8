// Runs a grid of CUDA threads on the host, one block after another, and checks each of their accesses to memory.
//
// A thread is a fiber that runs until it has to wait for others. A warp runs on until its block's next barrier, and
// blocks take their warps in alternating orders, so that a missing barrier gives wrong numbers. The kernel is compiled
// with sanitizers, whose calls end here and not in their libraries. Its shared memory is the thread-local storage.

#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define UNCHECKED __attribute__((no_sanitize("thread", "undefined")))
#define EXPORTED extern "C" __attribute__((visibility("default"))) UNCHECKED

struct uint3 {
    unsigned x, y, z;
};
static uint3 thread_index, block_index, block_size, grid_size;

namespace simulator {

using Address = unsigned long;
constexpr int LANES = 32, MOST_THREADS = 1024;
constexpr Address STACK = 64 * 1024 + 320;  // not a power of two, which would put all stacks in one set of the cache
constexpr Address SECTOR = 32, CACHED_SECTORS = 2 * 1024 * 1024 / SECTOR;

struct Range {
    Address start, size;
    UNCHECKED bool holds(Address address, Address bytes) const {
        return address - start < size && address - start + bytes <= size;
    }
};

struct Sector {
    Address missed_at[2];  // for reads and for writes: the count of all misses at its own latest
    Address block;         // the latest that has read it
};

struct Tensor {  // as in cuda_c.py
    Range range;
    Address moved, loaded;
    Sector* sectors;
};

enum State { IN_WARP, AT_BARRIER, FINISHED };
using Context = void* [5];
struct Thread {
    Context context;
    uint3 index;
    State state;
    int line, lane;
};

static void (*kernel)();
static const char* arguments;
static Thread threads[MOST_THREADS], *current, *warp_end;
static Context scheduler;
static Range stacks, image, shared;
static Tensor *tensors, *tensors_end;
static Address started, blocks, misses;
static char failure[256];

// Threads

[[noreturn]] __attribute__((noinline)) UNCHECKED static void jump(Context to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) UNCHECKED static void switch_to(Context from, Context to) {
    if (!__builtin_setjmp(from)) jump(to);
}

template <class... Details>
[[noreturn]] UNCHECKED static void fail(const char* format, Details... details) {
    snprintf(failure, sizeof failure, format, details...);
    jump(scheduler);
}

// Let the warp's next lane run, or after its last one the scheduler.
UNCHECKED static void wait(State state, int line) {
    Thread* self = current++;
    self->state = state, self->line = line;
    if (current != warp_end) thread_index = current->index;
    switch_to(self->context, current == warp_end ? scheduler : current->context);
}

UNCHECKED static void thread_main() {
    switch_to(current->context, scheduler);
    for (;;) kernel(), wait(FINISHED, 0);
}

// ucontext makes a system call for each switch, so it only starts the fibers.
__attribute__((noinline)) UNCHECKED static void enter_new_thread(char* stack) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack, 0, STACK};
    makecontext(&context, thread_main, 0);
    setcontext(&context);
}

__attribute__((noinline)) UNCHECKED static void start_thread() {
    current = threads + started;
    if (!__builtin_setjmp(scheduler)) enter_new_thread((char*)stacks.start + started++ * STACK);
}

UNCHECKED static bool agree(const Thread* first, const Thread* end, const char* what) {
    for (const Thread* each = first; each != end && !*failure; each++)
        if (each->state != first->state || each->line != first->line) {
            const Thread* waiting = first->state == FINISHED ? each : first;
            thread_index = (waiting == first ? each : first)->index;
            snprintf(failure, sizeof failure, "%s at line %d was missed", what, waiting->line);
        }
    return !*failure;
}

// What the lanes of a warp hand to each other: this time's, and last time's, which they may still be reading.
using Message = float[8];
alignas(32) static Message messages[2][LANES];
static int turn;

UNCHECKED static inline int lane() { return current->lane; }

UNCHECKED __attribute__((always_inline)) static inline const Message* exchange(unsigned mask, const void* data,
                                                                               int size, int line) {
    if (mask != ~0u) fail("only a full mask is simulated, at line %d", line);
    if (warp_end[-1].lane != LANES - 1) fail("a warp's collective at line %d lacks some lanes", line);
    Message* all = messages[turn];
    memcpy(all[lane()], data, size);
    wait(IN_WARP, line);
    return all;
}

UNCHECKED static void run_warp(Thread* first, Thread* end) {
    do {
        current = first, warp_end = end, thread_index = first->index, turn ^= 1;
        switch_to(scheduler, first->context);
    } while (agree(first, end, "a barrier or a warp's collective") && first->state == IN_WARP);
}

UNCHECKED static void run_block(int size) {
    memset((void*)shared.start, 0xff, shared.size);  // NaN
    int warps = (size + LANES - 1) / LANES;
    bool is_backwards = blocks++ % 2;
    do
        for (int each = 0; each < warps && !*failure; each++) {
            int first = LANES * (is_backwards ? warps - 1 - each : each);
            run_warp(threads + first, threads + (first + LANES < size ? first + LANES : size));
        }
    while (agree(threads, threads + size, "a barrier") && threads->state != FINISHED);
}

// Memory

// The cache is first in, first out, and starts each launch empty.
UNCHECKED static void count(Tensor& tensor, Address address, Address bytes, bool writes) {
    for (Address number = address / SECTOR; number <= (address + bytes - 1) / SECTOR; number++) {
        Sector& sector = tensor.sectors[number - tensor.range.start / SECTOR];
        if (misses - sector.missed_at[writes] >= CACHED_SECTORS)
            sector.missed_at[writes] = ++misses, tensor.moved += SECTOR;
        if (!writes && sector.block != blocks) sector.block = blocks, tensor.loaded += SECTOR;
    }
}

UNCHECKED static void check(Address address, Address bytes, bool writes) {
    if (stacks.holds(address, bytes) || shared.holds(address, bytes) || image.holds(address, bytes)) return;
    for (Tensor* tensor = tensors; tensor != tensors_end; tensor++)
        if (tensor->range.holds(address, bytes))
            return tensor->sectors ? count(*tensor, address, bytes, writes) : void();
    fail("an illegal memory access was encountered: a %s of %lu bytes", writes ? "store" : "load", bytes);
}

struct Location {
    const char* file;
    unsigned line;
};

#define CHECK_ACCESSES_OF(BYTES)                                                                      \
    extern "C" UNCHECKED void __tsan_read##BYTES(void* at) { check(Address(at), BYTES, false); } \
    extern "C" UNCHECKED void __tsan_write##BYTES(void* at) { check(Address(at), BYTES, true); }
CHECK_ACCESSES_OF(1) CHECK_ACCESSES_OF(2) CHECK_ACCESSES_OF(4) CHECK_ACCESSES_OF(8) CHECK_ACCESSES_OF(16)

extern "C" {
UNCHECKED void __tsan_init() {}
UNCHECKED void __tsan_read_range(void* at, long bytes) { check(Address(at), bytes, false); }
UNCHECKED void __tsan_write_range(void* at, long bytes) { check(Address(at), bytes, true); }
UNCHECKED void __ubsan_handle_type_mismatch_v1_abort(void* where, void*) {
    fail("misaligned address at %s:%u", ((Location*)where)->file, ((Location*)where)->line);
}
UNCHECKED void __ubsan_handle_out_of_bounds_abort(void* where, void*) {
    fail("an array's index is out of bounds at %s:%u", ((Location*)where)->file, ((Location*)where)->line);
}
}

// Finds this library's constants and its thread-local storage.
UNCHECKED static int find_own_memory(dl_phdr_info* library, size_t, void*) {
    image = {library->dlpi_addr, 0}, shared = {Address(library->dlpi_tls_data), 0};
    for (auto* segment = library->dlpi_phdr; segment != library->dlpi_phdr + library->dlpi_phnum; segment++) {
        if (segment->p_type == PT_LOAD) image.size = segment->p_vaddr + segment->p_memsz;
        if (segment->p_type == PT_TLS) shared.size = segment->p_memsz;
    }
    return image.holds(Address(&image), 1);
}

// Launches

struct Argument {  // converts to whatever the kernel's parameter is
    int offset;
    template <class Type>
    UNCHECKED operator Type() const {
        return *(const Type*)(arguments + offset);
    }
};

// Returns what went wrong, or nothing. With `counts`, it fills in each tensor's traffic.
UNCHECKED static const char* launch(void (*body)(), const uint3* shape, const char* values, Tensor* given, int number,
                                    bool counts) {
    static thread_local volatile char touched;  // the storage is allocated at its first use
    touched = 0;
    dl_iterate_phdr(find_own_memory, nullptr);
    if (!stacks.start) stacks = {Address(malloc(MOST_THREADS * STACK)), MOST_THREADS * STACK};
    kernel = body, grid_size = shape[0], block_size = shape[1], arguments = values;
    tensors = given, tensors_end = given + number, blocks = 0, misses = CACHED_SECTORS, *failure = 0;
    for (Tensor* each = tensors; counts && each != tensors_end; each++)
        each->sectors = (Sector*)calloc(each->range.size / SECTOR + 2, sizeof(Sector));

    unsigned width = block_size.x, height = block_size.y, size = width * height * block_size.z;
    while (started < size) start_thread();
    for (unsigned each = 0; each < size; each++) {
        threads[each].index = {each % width, each / width % height, each / width / height};
        threads[each].lane = each % LANES;
    }
    for (unsigned z = 0; z < grid_size.z; z++)
        for (unsigned y = 0; y < grid_size.y; y++)
            for (unsigned x = 0; x < grid_size.x && !*failure; x++) block_index = {x, y, z}, run_block(size);

    for (Tensor* each = tensors; each != tensors_end; each++) free(each->sectors);
    if (!*failure) return nullptr;
    started = 0;  // they have stopped halfway
    size_t length = strlen(failure);
    snprintf(failure + length, sizeof failure - length, " (block [%u,%u,%u], thread [%u,%u,%u])", block_index.x,
             block_index.y, block_index.z, thread_index.x, thread_index.y, thread_index.z);
    return failure;
}

}  // namespace simulator
