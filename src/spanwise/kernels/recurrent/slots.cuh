// Each row of a batch reads its state from the slot `sources[row]`, and writes it to the slot `targets[row]`.
// In a step with draft tokens, `targets` has `kept` such lines, for the states after a row's last `kept` tokens.
//
// A graph's batch is padded with copies of one row, which have that row's slots. Only the first of such twins runs,
// or the others might read the state after it has been written over. It stores its outputs for all of them.
// The row is `blockIdx.z`, and whole warps must call these functions.

// The slot for the row's state after a token that `later` others follow. There is one if `later < kept`.
INLINE i64 target_of(const i64* targets, int kept, int later) {
    return targets[(kept - 1 - later) * gridDim.z + blockIdx.z];
}

template <typename Visit>
INLINE void for_each_twin(const i64* targets, Visit visit) {
    const int rows = gridDim.z, lane = threadIdx.x % WARP;
    for (int first = 0; first < rows; first += WARP) {
        const bool is_twin = first + lane < rows && targets[first + lane] == targets[blockIdx.z];
        for (u32 twins = __ballot_sync(ALL_LANES, is_twin); twins; twins &= twins - 1) visit(first + __ffs(twins) - 1);
    }
}

INLINE bool has_earlier_twin(const i64* targets) {
    bool found = false;
    for_each_twin(targets, [&](int row) { found |= row < int(blockIdx.z); });
    return found;
}
