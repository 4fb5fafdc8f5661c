// Lets many threads add to a few of a map's counters. A block first sums each counter's additions in a cell of shared
// memory, since additions to one global word take turns. Every thread must call `start_tallies` and `end_tallies`.

// Each counter is two words, the low one first.
@group(0) @binding(7) var<storage, read_write> counters: array<atomic<u32>>;

const TALLY_TRIES = 4u;

var<workgroup> tally_counters: array<atomic<u32>, BLOCK>;
var<workgroup> tally_sums: array<atomic<u32>, BLOCK>;

// A place in the queue for a counter. With no cell, `rank` is the counter's value before the addition.
struct Ticket { cell: u32, rank: u32 }

fn low_word_of(counter: u32) -> u32 { return atomicLoad(&counters[2u * counter]); }

// Returns the low word before the addition.
fn add_to(counter: u32, count: u32) -> u32 {
    let before = atomicAdd(&counters[2u * counter], count);
    if before + count < before { atomicAdd(&counters[2u * counter + 1u], 1u); }
    return before;
}

fn start_tallies(lane: u32) {
    workgroupBarrier();
    atomicStore(&tally_counters[lane], NONE);
    atomicStore(&tally_sums[lane], 0u);
    workgroupBarrier();
}

// Adds one to a counter.
fn tally(counter: u32) -> Ticket {
    var ticket = Ticket(NONE, 0u);
    for (var attempt = 0u; attempt < TALLY_TRIES && ticket.cell == NONE; attempt++) {
        let cell = (mix_bits(counter) + attempt) % BLOCK;
        if atomicLoad(&tally_counters[cell]) == NONE { _ = atomicCompareExchangeWeak(&tally_counters[cell], NONE, counter); }
        if atomicLoad(&tally_counters[cell]) == counter { ticket = Ticket(cell, atomicAdd(&tally_sums[cell], 1u)); }
    }
    if ticket.cell == NONE { ticket.rank = add_to(counter, 1u); }
    return ticket;
}

fn end_tallies(lane: u32) {
    workgroupBarrier();
    let counter = atomicLoad(&tally_counters[lane]);
    if counter != NONE { atomicStore(&tally_sums[lane], add_to(counter, atomicLoad(&tally_sums[lane]))); }
    workgroupBarrier();
}

// After `end_tallies`: the counter's value before the ticket's addition, which no other ticket shares.
fn number_of(ticket: Ticket) -> u32 {
    if ticket.cell == NONE { return ticket.rank; }
    return ticket.rank + atomicLoad(&tally_sums[ticket.cell]);
}
