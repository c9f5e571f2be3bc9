// SPDX-License-Identifier: MPL-2.0
//! The types of resource that a machine has, and the units in which they are counted.

use std::sync::Arc;

use ferroflux_format::size;
use ferroflux_resource::graph::{Pool, kind};
use rustc_hash::FxHashMap;

/// The base unit of sizes.
const BYTES: &str = "B";
/// The other base units that may have a decimal prefix.
const METRIC: &[&str] = &["W", "Wh", "J", "Hz", "bps", "b/s", "B/s", "IOPS"];
/// The base units of resources that flow, such as power, and the types that flow whatever their unit.
const FLOWING: &[&str] = &["W", "bps", "b/s", "B/s", "IOPS", "power", "bandwidth"];

/// A type of resource, as an index into [`Kinds`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct KindId(u32);

impl KindId {
    pub const CORE: KindId = KindId(0);
    pub const GPU: KindId = KindId(1);
    pub const NODE: KindId = KindId(2);

    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// Whether R lists each by an id of its own.
    pub fn is_child(self) -> bool {
        matches!(self, KindId::CORE | KindId::GPU)
    }
}

/// The properties of one type of resource.
#[derive(Clone, Debug, Default)]
pub(crate) struct KindInfo {
    pub name: Arc<str>,
    /// The unit in which amounts are kept. Empty if they count whole resources.
    pub base: String,
    /// How many base units a count with no unit stands for. It follows from the unit of the first pool.
    pub grain: u64,
    /// Whether execution targets have the type.
    pub is_node: bool,
    /// Whether some lie inside nodes.
    pub inside: bool,
    /// Whether some lie outside of all nodes.
    pub above: bool,
    /// Whether some have other vertices below them.
    pub nested: bool,
    /// Whether some have a size or a unit, and nothing in them.
    pub sized: bool,
    /// Whether two of the type have a node in common.
    pub tangled: bool,
}

impl KindInfo {
    pub fn exists(&self) -> bool {
        self.is_node || self.inside || self.above
    }

    /// Whether it is handed out in amounts, and not one by one.
    pub fn is_pooled(&self) -> bool {
        !self.is_node && (self.sized || (self.above && !self.inside && !self.nested))
    }

    /// Whether it flows to the nodes, as power does, so that every pool on the way must carry it.
    pub fn flows(&self) -> bool {
        FLOWING.contains(&&*self.name) || FLOWING.contains(&self.base.as_str())
    }

    /// How many base units there are in `unit`, unless it measures something else.
    pub fn worth(&self, unit: &str) -> Option<u64> {
        let (base, multiple) = split_unit(unit);
        (base == self.base).then_some(multiple)
    }

    /// An amount in words: `1 core`, `4 gpus`, `6G of memory`.
    pub fn words(&self, amount: u64) -> String {
        let number = amount_in_words(amount, &self.base);
        match amount {
            _ if !self.base.is_empty() => format!("{number} of {}", self.name),
            1 => format!("1 {}", self.name),
            _ if self.name.ends_with('s') || &*self.name == kind::MEMORY => format!("{number} {}", self.name),
            _ if self.name.ends_with("ch") => format!("{number} {}es", self.name),
            _ => format!("{number} {}s", self.name),
        }
    }
}

/// An amount of a base unit, for people: `4`, `1.5G`, `20 kW`.
pub fn amount_in_words(amount: u64, base: &str) -> String {
    match base {
        "" => amount.to_string(),
        BYTES => size::format(amount),
        _ if METRIC.contains(&base) && amount >= 1000 => {
            let power = (amount.ilog10() / 3).min(4);
            let prefix = ["k", "M", "G", "T"][power as usize - 1];
            format!("{} {prefix}{base}", amount as f64 / 1000f64.powi(power as i32))
        }
        _ => format!("{amount} {base}"),
    }
}

/// The base unit of `unit`, and how many of that it is.
fn split_unit(unit: &str) -> (&str, u64) {
    if let Some(bytes) = size::unit(unit) {
        return (BYTES, bytes);
    }
    let prefixed = [("k", 1), ("K", 1), ("M", 2), ("G", 3), ("T", 4)]
        .into_iter()
        .find_map(|(prefix, power)| {
            unit.strip_prefix(prefix)
                .filter(|base| METRIC.contains(base))
                .map(|base| (base, 1000u64.pow(power)))
        });
    prefixed.unwrap_or((unit, 1))
}

/// Every type of one machine. Cores, GPUs and nodes are always listed, even if it has none.
#[derive(Clone, Debug)]
pub(crate) struct Kinds {
    infos: Vec<KindInfo>,
    by_name: FxHashMap<Arc<str>, KindId>,
}

impl Default for Kinds {
    fn default() -> Self {
        let mut kinds = Kinds {
            infos: Vec::new(),
            by_name: FxHashMap::default(),
        };
        for name in [kind::CORE, kind::GPU, kind::NODE] {
            kinds.intern(&name.into());
        }
        kinds
    }
}

impl Kinds {
    pub fn len(&self) -> usize {
        self.infos.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (KindId, &KindInfo)> {
        (0..).map(KindId).zip(&self.infos)
    }

    /// The type of this name, if the machine has any of it.
    pub fn find(&self, name: &str) -> Option<KindId> {
        self.by_name.get(name).copied().filter(|&kind| self[kind].exists())
    }

    pub fn intern(&mut self, name: &Arc<str>) -> KindId {
        if let Some(&kind) = self.by_name.get(name) {
            return kind;
        }
        let kind = KindId(self.infos.len() as u32);
        self.by_name.insert(name.clone(), kind);
        self.infos.push(KindInfo {
            name: name.clone(),
            grain: 1,
            ..KindInfo::default()
        });
        kind
    }

    /// Records a vertex that is not a node, and returns its type.
    pub fn observe(&mut self, pool: &Pool, is_leaf: bool) -> KindId {
        let kind = self.intern(&pool.kind);
        let info = &mut self[kind];
        info.nested |= !is_leaf;
        if is_leaf && !kind.is_child() {
            if info.base.is_empty() {
                let (base, grain) = split_unit(pool.unit());
                info.base = base.to_owned();
                info.grain = grain;
            }
            info.sized |= pool.size != 1 || !pool.unit().is_empty();
        }
        kind
    }
}

impl std::ops::Index<KindId> for Kinds {
    type Output = KindInfo;

    fn index(&self, kind: KindId) -> &KindInfo {
        &self.infos[kind.index()]
    }
}

impl std::ops::IndexMut<KindId> for Kinds {
    fn index_mut(&mut self, kind: KindId) -> &mut KindInfo {
        &mut self.infos[kind.index()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_convert_only_within_one_measure() {
        assert_eq!(split_unit("GB"), split_unit("GiB"));
        assert_eq!(split_unit("KW"), ("W", 1000));
        assert_eq!(split_unit("Gbps"), ("bps", 1_000_000_000));
        assert_eq!(split_unit("Tokens"), ("Tokens", 1));
        assert_eq!(
            [amount_in_words(2500, "W"), amount_in_words(3 << 29, "B")],
            ["2.5 kW", "1.5G"]
        );
    }
}
