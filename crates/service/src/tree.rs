// SPDX-License-Identifier: MPL-2.0
//! The shape of the tree of brokers. Every broker knows all of it.

use std::sync::Arc;

use ferroflux_format::{Idset, Rank};

/// Which broker is the parent of which. Rank 0 is the root. Cloning is cheap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tree {
    /// By rank; the root is its own parent.
    parents: Arc<[Rank]>,
}

/// Why a tree cannot be built.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TreeError {
    /// The name is not one that [`Tree::named`] knows.
    #[error("unknown topology {0:?}: expected kary:K or binomial")]
    Unknown(String),
    /// A rank does not lead to the root.
    #[error("the parents of rank {0} do not lead to rank 0")]
    Unrooted(u32),
}

impl Tree {
    /// The tree of `size` brokers that `kary:K` or `binomial` names. `kary:0` puts every rank below the root.
    pub fn named(name: &str, size: u32) -> Result<Tree, TreeError> {
        let fanout = name.strip_prefix("kary:").and_then(|fanout| fanout.parse::<u32>().ok());
        if fanout.is_none() && name != "binomial" {
            return Err(TreeError::Unknown(name.into()));
        }
        let parent = |rank: u32| match fanout {
            Some(fanout) => rank.saturating_sub(1).checked_div(fanout).unwrap_or(0),
            None => rank & rank.saturating_sub(1),
        };
        Ok(Tree {
            parents: (0..size.max(1)).map(|rank| Rank(parent(rank))).collect(),
        })
    }

    /// The tree in which rank `n` has the parent `parents[n]`, and rank 0 itself.
    pub fn from_parents(parents: Vec<Rank>) -> Result<Tree, TreeError> {
        if parents.first() != Some(&Rank(0)) {
            return Err(TreeError::Unrooted(0));
        }
        let tree = Tree {
            parents: parents.into(),
        };
        let rooted = |rank: &u32| tree.path_to_root(Rank(*rank)).take(tree.parents.len()).last() == Some(Rank(0));
        match (0..tree.size()).find(|rank| !rooted(rank)) {
            Some(rank) => Err(TreeError::Unrooted(rank)),
            None => Ok(tree),
        }
    }

    /// The number of brokers.
    pub fn size(&self) -> u32 {
        self.parents.len() as u32
    }

    /// The parent of a rank; the root has none.
    pub fn parent(&self, rank: Rank) -> Option<Rank> {
        self.parents.get(rank.0 as usize).copied().filter(|_| rank != Rank(0))
    }

    /// The children of a rank, in order. This looks at every rank: keep the result.
    pub fn children(&self, rank: Rank) -> Vec<Rank> {
        (1..self.size())
            .map(Rank)
            .filter(|&child| self.parent(child) == Some(rank))
            .collect()
    }

    /// A rank and all below it. This looks at every rank: keep the result.
    pub fn subtree(&self, top: Rank) -> Idset {
        (0..self.size())
            .filter(|&rank| self.path_to_root(Rank(rank)).any(|above| above == top))
            .collect()
    }

    /// The child of `from` whose subtree contains `to`.
    pub fn child_toward(&self, from: Rank, to: Rank) -> Option<Rank> {
        self.path_to_root(to).find(|&rank| self.parent(rank) == Some(from))
    }

    /// The number of links between a rank and the root.
    pub fn level(&self, rank: Rank) -> usize {
        self.path_to_root(rank).count() - 1
    }

    /// Rank 0 and every rank that has children: those whose loss cuts off others.
    pub fn critical_ranks(&self) -> Idset {
        self.parents.iter().map(|rank| rank.0).collect()
    }

    /// A rank, its parent, and so on up to the root.
    fn path_to_root(&self, rank: Rank) -> impl Iterator<Item = Rank> {
        std::iter::successors(Some(rank), |&rank| self.parent(rank))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parents(tree: &Tree) -> Vec<u32> {
        tree.parents.iter().map(|rank| rank.0).collect()
    }

    #[test]
    fn named_trees_have_their_shapes() {
        assert_eq!(parents(&Tree::named("kary:2", 7).unwrap()), [0, 0, 0, 1, 1, 2, 2]);
        assert_eq!(parents(&Tree::named("kary:1", 4).unwrap()), [0, 0, 1, 2]);
        assert_eq!(parents(&Tree::named("kary:0", 4).unwrap()), [0, 0, 0, 0]);
        assert_eq!(parents(&Tree::named("binomial", 8).unwrap()), [0, 0, 0, 2, 0, 4, 4, 6]);
        assert_eq!(Tree::named("kary:-1", 2), Err(TreeError::Unknown("kary:-1".into())));
    }

    #[test]
    fn a_tree_knows_the_way_down() {
        let tree = Tree::named("kary:2", 7).unwrap();
        assert_eq!(tree.child_toward(Rank(0), Rank(6)), Some(Rank(2)));
        assert_eq!(tree.child_toward(Rank(1), Rank(6)), None);
        assert_eq!(tree.child_toward(Rank(1), Rank(1)), None);
        assert_eq!(tree.child_toward(Rank(0), Rank(99)), None);
        assert_eq!(tree.subtree(Rank(1)).to_string(), "1,3-4");
        assert_eq!(tree.critical_ranks().to_string(), "0-2");
        assert_eq!(tree.level(Rank(5)), 2);
    }

    #[test]
    fn parents_that_form_a_loop_are_refused() {
        assert_eq!(
            Tree::from_parents([0, 2, 1].map(Rank).into()),
            Err(TreeError::Unrooted(1))
        );
        assert_eq!(Tree::from_parents([0, 7].map(Rank).into()), Err(TreeError::Unrooted(1)));
        assert_eq!(
            Tree::from_parents([0, 2, 0].map(Rank).into()).unwrap().level(Rank(1)),
            2
        );
    }
}
