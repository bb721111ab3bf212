//! Recognises streams among a handle's reads, and says what to read ahead. Pure; counts in blocks.

use std::ops::Range;

/// The kernel's own read-ahead arrives out of order, and skips what it has cached.
const JITTER_BLOCKS: u64 = 4;
/// Threads that share a descriptor each make a stream.
const MAX_STREAMS: usize = 8;
const WINDOW_PER_BLOCK_READ: u64 = 8;
/// Past this, a window grows only by what has been read, which bounds the waste when a reader stops early.
pub const USUAL_WINDOW_BLOCKS: u64 = 256;
const RUNS_PER_WINDOW: u64 = 8;
pub const MAX_RUN_BLOCKS: u64 = 16;

struct Stream {
    at: u64,
    blocks_read: u64,
    requested_to: u64,
}

/// Long runs are cheap. But at the start of a stream and at the end of its file, only short ones keep several
/// connections busy.
fn run_blocks(window: u64, blocks_left: u64) -> u64 {
    let near_start = (window / RUNS_PER_WINDOW).max(window.min(2));
    let near_end = (blocks_left / RUNS_PER_WINDOW).max(4);
    near_start.min(near_end).min(MAX_RUN_BLOCKS)
}

/// Rounds a range out to the runs that a fill of the whole file uses.
fn whole_runs(blocks: Range<u64>, file_blocks: u64) -> Vec<Range<u64>> {
    let numbers = blocks.start / MAX_RUN_BLOCKS..blocks.end.div_ceil(MAX_RUN_BLOCKS);
    numbers.map(|number| number * MAX_RUN_BLOCKS..file_blocks.min((number + 1) * MAX_RUN_BLOCKS)).collect()
}

#[derive(Debug, PartialEq)]
pub enum ReadStep {
    /// Nothing new.
    Stay,
    /// The read belongs to no stream.
    Jump,
    /// A stream has moved on. Each range is worth one request.
    Advance(Vec<Range<u64>>),
    /// A young stream has moved on, in a part that is being filled. These runs of the fill should come first.
    JoinFill(Vec<Range<u64>>),
}

/// Most recent first.
#[derive(Default)]
pub struct Streams(Vec<Stream>);

impl Streams {
    /// The blocks before `fill_reach` are going to be fetched anyway.
    pub fn observe(&mut self, block: u64, file_blocks: u64, max_window: u64, fill_reach: u64) -> ReadStep {
        let Some(found) = self.0.iter().position(|stream| stream.at.abs_diff(block) <= JITTER_BLOCKS) else {
            self.0.truncate(MAX_STREAMS - 1);
            self.0.insert(0, Stream { at: block, blocks_read: 0, requested_to: block });
            return ReadStep::Jump;
        };
        self.0[..=found].rotate_right(1);
        let stream = &mut self.0[0];
        if block <= stream.at {
            return ReadStep::Stay;
        }
        stream.at = block;
        stream.blocks_read += 1;
        let earned = (stream.blocks_read * WINDOW_PER_BLOCK_READ).min(USUAL_WINDOW_BLOCKS + stream.blocks_read);
        let window = max_window.min(earned);
        let end = file_blocks.min(block + 1 + window);
        let mut start = stream.requested_to.max(block + 1);
        // The short runs of a young stream would cut those of the fill to pieces.
        if stream.blocks_read < MAX_RUN_BLOCKS && start < end && end <= fill_reach {
            stream.requested_to = end.next_multiple_of(MAX_RUN_BLOCKS);
            return ReadStep::JoinFill(whole_runs(start..end, file_blocks));
        }
        let mut runs = Vec::new();
        while start < end {
            let run_end = file_blocks.min(start + run_blocks(window, file_blocks - start));
            if run_end > end {
                break;
            }
            runs.push(start..run_end);
            start = run_end;
        }
        stream.requested_to = start;
        ReadStep::Advance(runs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn requested(reads: impl Iterator<Item = u64>, file_blocks: u64, max_window: u64) -> Vec<u64> {
        let mut streams = Streams::default();
        let mut blocks = Vec::new();
        for block in reads {
            if let ReadStep::Advance(runs) = streams.observe(block, file_blocks, max_window, 0) {
                assert!(runs.iter().all(|run| run.start > block && run.end <= block + 1 + max_window));
                blocks.extend(runs.into_iter().flatten());
            }
        }
        blocks
    }

    #[test]
    fn a_stream_requests_each_block_once_within_its_window() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..200 {
            let file_blocks = random.u64(3..700);
            let max_window = random.u64(1..300);
            assert_eq!(requested(0..file_blocks, file_blocks, max_window), (2..file_blocks).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_reader_that_stops_early_wastes_at_most_what_it_has_read_and_the_usual_window() {
        let requested = requested(0..300, 100_000, 5000).len() as u64;
        assert!((300 + USUAL_WINDOW_BLOCKS..=600 + USUAL_WINDOW_BLOCKS).contains(&requested), "{requested}");
    }

    #[test]
    fn scattered_reads_request_nothing() {
        assert_eq!(requested((0..100).map(|step| step * 997 % 10_000), 10_000, 256), [0; 0]);
    }

    #[test]
    fn a_stream_asks_for_whole_runs_of_a_fill_while_it_is_young_and_for_no_block_twice() {
        let mut random = fastrand::Rng::with_seed(8);
        for _ in 0..200 {
            let file_blocks = random.u64(3..700);
            let first = random.u64(..file_blocks - 2);
            let max_window = random.u64(1..300);
            let mut streams = Streams::default();
            let mut blocks = Vec::new();
            for block in first..file_blocks {
                let is_young = block - first < MAX_RUN_BLOCKS;
                match streams.observe(block, file_blocks, max_window, file_blocks) {
                    ReadStep::JoinFill(runs) => {
                        assert!(is_young && runs.iter().all(|run| run.start % MAX_RUN_BLOCKS == 0));
                        blocks.extend(runs.into_iter().flatten());
                    }
                    ReadStep::Advance(runs) => {
                        assert!(!is_young || runs.is_empty());
                        blocks.extend(runs.into_iter().flatten());
                    }
                    ReadStep::Stay | ReadStep::Jump => {}
                }
            }
            let start = (first + 2) / MAX_RUN_BLOCKS * MAX_RUN_BLOCKS;
            assert_eq!(blocks, (start..file_blocks).collect::<Vec<_>>());
        }
    }

    #[test]
    fn two_interleaved_streams_are_both_followed() {
        let blocks = requested((0..10).flat_map(|step| [step, 5000 + step]), 10_000, 256);
        assert!(blocks.contains(&20) && blocks.contains(&5020));
    }
}
