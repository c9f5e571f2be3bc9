// SPDX-License-Identifier: MPL-2.0
//! `PMI_process_mapping`, from which a process learns which others share its node.

/// The key under which a launcher presets the mapping.
pub const KEY: &str = "PMI_process_mapping";

/// The node of each of `size` ranks, or `None` if `mapping` is unknown or malformed. Blocks repeat until every rank
/// has a node, as MPICH reads them.
pub fn nodes(mapping: &str, size: u32) -> Option<Vec<u32>> {
    let blocks = mapping.strip_prefix("(vector,(")?.strip_suffix("))")?.split("),(");
    let blocks: Vec<_> = blocks.map(block).collect::<Option<_>>()?;
    let ranks = |&(first, end, per_node): &(u32, u32, u32)| {
        (first..end).flat_map(move |node| std::iter::repeat_n(node, per_node as usize))
    };
    Some(blocks.iter().cycle().flat_map(ranks).take(size as usize).collect())
}

/// The ranks on the node of `rank`, itself included. Without a usable mapping it is taken to be alone.
pub fn clique(mapping: &str, rank: u32, size: u32) -> Vec<u32> {
    let nodes = nodes(mapping, size).unwrap_or_default();
    let Some(own) = nodes.get(rank as usize) else {
        return vec![rank];
    };
    (0..)
        .zip(&nodes)
        .filter_map(|(rank, node)| (node == own).then_some(rank))
        .collect()
}

/// A block that places at least one rank: its first node, the node after its last, and the ranks on each.
fn block(text: &str) -> Option<(u32, u32, u32)> {
    let numbers: Vec<u32> = text
        .split(',')
        .map(|number| number.parse().ok())
        .collect::<Option<_>>()?;
    let [first, count @ 1..=u32::MAX, per_node @ 1..=u32::MAX] = numbers[..] else {
        return None;
    };
    Some((first, first.checked_add(count)?, per_node))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_examples_of_the_rfc() {
        assert_eq!(clique("(vector,(0,2,2))", 2, 4), [2, 3]);
        assert_eq!(clique("(vector,(0,2,1),(0,2,1))", 2, 4), [0, 2]);
        assert_eq!(clique("(vector,(0,4,1),(0,4,1),(2,2,1),(2,2,1))", 3, 12), [3, 7, 9, 11]);
    }

    #[test]
    fn repeats_a_short_mapping() {
        assert_eq!(clique("(vector,(0,1,1))", 1, 3), [0, 1, 2]);
    }

    #[test]
    fn a_rank_is_alone_without_a_usable_mapping() {
        for mapping in [
            "",
            "(vector,())",
            "(vector,(0,0,1))",
            "(vector,(0,1,0))",
            "(vector,(4294967295,2,1))",
        ] {
            assert_eq!(clique(mapping, 1, 3), [1], "{mapping}");
        }
    }
}
