//! Shares one scratch allocation between buffers that are not needed at the same time.

/// A buffer of `size` units that is in use from kernel `first` to kernel `last`, both included.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Lifetime {
    pub size: usize,
    pub first: usize,
    pub last: usize,
}

/// An offset for each buffer, and the size of the whole. Offsets are sums of sizes, so they keep the sizes' alignment.
pub fn place_buffers(buffers: &[Lifetime]) -> (Vec<usize>, usize) {
    let mut by_start: Vec<usize> = (0..buffers.len()).collect();
    by_start.sort_by_key(|&index| buffers[index].first);
    let mut offsets = vec![0; buffers.len()];
    let mut total = 0;
    // The buffers in use, in order of offset.
    let mut live: Vec<usize> = Vec::new();
    for index in by_start {
        let buffer = buffers[index];
        live.retain(|&other| buffers[other].last >= buffer.first);
        let (mut offset, mut rank) = (0, 0);
        while rank < live.len() && offsets[live[rank]] < offset + buffer.size {
            offset = offsets[live[rank]] + buffers[live[rank]].size;
            rank += 1;
        }
        live.insert(rank, index);
        offsets[index] = offset;
        total = total.max(offset + buffer.size);
    }
    (offsets, total)
}

#[cfg(test)]
mod tests {
    use super::{Lifetime, place_buffers};

    #[test]
    fn space_is_reused_only_after_its_last_reader() {
        let buffers =
            [(4, 0, 1), (2, 1, 3), (3, 2, 3), (2, 3, 4)].map(|(size, first, last)| Lifetime { size, first, last });
        assert_eq!(place_buffers(&buffers), (vec![0, 4, 0, 6], 8));
    }
}
