#include "engine/parallel/sequence_parallel.h"

CausalMask token_runs(int64_t seq_len, int runs, int parts, int index) {
    if (parts == 1)
        return (CausalMask){.seq_len = seq_len};
    const int64_t length = seq_len / runs / parts;
    return (CausalMask){
        .seq_len = seq_len,
        .run_len = length,
        .run_starts = {index * length, runs == 2 ? seq_len - (index + 1) * length : 0}};
}

// Returns the rows of `all` in one of `member`'s token runs. `number` is the run's index among that
// member's runs of all sequences.
static Tensor run_in(const TokenSplit *split, Tensor all, int member, int64_t number) {
    const CausalMask runs =
        token_runs(all.rows / split->sequences, split->runs, split->group.size, member);
    return tensor_rows(all, causal_mask_token(&runs, number * runs.run_len), runs.run_len);
}

void tokens_all_gather_into(const TokenSplit *split, Tensor all, Tensor own) {
    const int64_t runs = split->sequences * split->runs, length = own.rows / runs;
    REQUIRE(all.rows == split->group.size * own.rows);
    Exchange exchange = exchange_open(split->comm, CHANNEL_MODEL, split->group);
    for (int member = 0; member < split->group.size; member++) {
        for (int64_t run = 0; run < runs; run++)
            send_and_receive(split->device, &exchange, member, run_in(split, all, member, run),
                             tensor_rows(own, run * length, length));
    }
    exchange_now(split->device, &exchange);
}

Tensor tokens_all_gather(const TokenSplit *split, const char *name, Tensor own) {
    if (!is_split(split))
        return own;
    const Tensor all =
        scratch_tensor(split->device, name, own.dtype, split->group.size * own.rows, own.cols);
    tokens_all_gather_into(split, all, own);
    return all;
}

// An all-to-all that returns this rank's rows of each member's `all`, stacked in member order.
static Tensor all_to_all_parts(const TokenSplit *split, Tensor all) {
    const int64_t runs = split->sequences * split->runs,
                  length = all.rows / split->group.size / runs;
    const Tensor parts = scratch_like(split->device, "received parts", all);
    Exchange exchange = exchange_open(split->comm, CHANNEL_MODEL, split->group);
    for (int member = 0; member < split->group.size; member++) {
        for (int64_t run = 0; run < runs; run++)
            send_and_receive(split->device, &exchange, member,
                             tensor_rows(parts, (member * runs + run) * length, length),
                             run_in(split, all, member, run));
    }
    exchange_now(split->device, &exchange);
    return parts;
}

void tokens_reduce_scatter_into(const TokenSplit *split, Tensor own, Tensor all, Tensor addend) {
    REQUIRE(all.rows == split->group.size * own.rows);
    const ArenaMark mark = scratch_mark(split->device);
    op_add_parts(split->device, &(AddPartsArgs){own, all_to_all_parts(split, all), addend});
    device_release(split->device, mark);
}

Tensor tokens_reduce_scatter(const TokenSplit *split, const char *name, Tensor all) {
    if (!is_split(split))
        return all;
    const Tensor own =
        scratch_tensor(split->device, name, all.dtype, all.rows / split->group.size, all.cols);
    tokens_reduce_scatter_into(split, own, all, (Tensor){0});
    return own;
}

Tensor tokens_all_to_all(const TokenSplit *split, const char *name, Tensor all) {
    return is_split(split) ? concatenate_columns(split->device, name, all_to_all_parts(split, all),
                                                 split->group.size)
                           : all;
}
