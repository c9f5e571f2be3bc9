// SPDX-License-Identifier: MPL-2.0
//! The matcher against a naive model, which knows only the R of each job and counts vertex by vertex.
//!
//! Nothing is allocated twice, no pool or conduit is overdrawn, each job gets what it asked for, and a request with
//! one kind of slot starts exactly when the model says that it fits.

use std::collections::BTreeMap;

use ferroflux_resource::ResourceSet;
use ferroflux_resource::graph::{CONTAINMENT, Place};
use ferroflux_sched::{MatchFormat, MatchPolicy, SchedSettings};
use proptest::prelude::*;

use crate::support::{Blueprint, Site, demand, held, seeded};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    /// Slots, wherever they fit.
    Packed,
    /// Nodes with one slot each.
    Spread,
    /// The same, with the nodes exclusive.
    Whole,
    /// Slots that are each an exclusive socket.
    Sockets,
}

#[derive(Clone, Copy, Debug)]
struct Ask {
    form: Form,
    count: u64,
    cores: u64,
    gpus: u64,
    gigabytes: u64,
    watts: u64,
    in_one_rack: bool,
}

#[derive(Clone, Debug)]
enum Step {
    Submit(Ask),
    End(prop::sample::Index),
    Reload,
}

impl Ask {
    fn inside(&self) -> impl Iterator<Item = (&'static str, u64)> {
        [("core", self.cores), ("gpu", self.gpus), ("memory", self.gigabytes)]
            .into_iter()
            .filter(|(_, n)| *n > 0)
    }

    fn text(&self) -> String {
        let parts = self.inside().chain((self.watts > 0).then_some(("power", self.watts)));
        let parts = parts
            .map(|(kind, count)| format!("{kind}={count}"))
            .collect::<Vec<_>>()
            .join(";");
        let (rack, count) = (if self.in_one_rack { "rack/" } else { "" }, self.count);
        match self.form {
            Form::Packed => format!("{rack}slot={count}/[{parts}]"),
            Form::Spread => format!("{rack}node={count}/slot/[{parts}]"),
            Form::Whole => format!("{rack}node={count}{{+x}}/slot/[{parts}]"),
            Form::Sockets => format!("{rack}slot={count}/socket/[{parts}]"),
        }
    }
}

/// How much of each vertex the running jobs have.
pub struct UsageModel<'a> {
    site: &'a Site,
    used: BTreeMap<Place, u64>,
}

impl<'a> UsageModel<'a> {
    /// Adds up some jobs, and fails if any vertex is overdrawn. To hold a container is to hold all in it.
    pub fn new(site: &'a Site, jobs: impl Iterator<Item = &'a ResourceSet>) -> UsageModel<'a> {
        let mut usage = UsageModel {
            site,
            used: BTreeMap::new(),
        };
        for resources in jobs {
            let selection = site.graph.locate(resources.graph().unwrap(), false).unwrap();
            let mut own: BTreeMap<Place, u64> = selection.amounts().filter(|(_, amount)| *amount > 0).collect();
            let contents = own.keys().flat_map(|&place| usage.below(place)).collect::<Vec<_>>();
            own.extend(contents.into_iter().map(|place| (place, site.graph.pool(place).size)));
            for (place, amount) in own {
                let used = usage.used.entry(place).or_default();
                *used += amount;
                assert!(
                    *used <= site.graph.pool(place).size,
                    "{} is overdrawn",
                    site.graph.path(place)
                );
            }
        }
        usage
    }

    fn below(&self, place: Place) -> Vec<Place> {
        self.site
            .graph
            .children(place, CONTAINMENT)
            .flat_map(|child| [vec![child], self.below(child)].concat())
            .collect()
    }

    fn of_kind(&self, places: impl IntoIterator<Item = Place>, kind: &str) -> Vec<Place> {
        places
            .into_iter()
            .filter(|&place| self.site.graph.pool(place).is(kind))
            .collect()
    }

    fn free(&self, places: impl IntoIterator<Item = Place>, kind: &str) -> u64 {
        let free = |place| self.site.graph.pool(place).size - self.used.get(&place).unwrap_or(&0);
        self.of_kind(places, kind).into_iter().map(free).sum()
    }

    fn is_idle(&self, container: Place) -> bool {
        self.below(container).iter().all(|place| !self.used.contains_key(place))
    }

    fn slots_in(&self, container: Place, ask: &Ask) -> u64 {
        ask.inside()
            .map(|(kind, each)| self.free(self.below(container), kind) / each)
            .min()
            .unwrap()
    }

    fn room_in_node(&self, node: Place, ask: &Ask) -> u64 {
        let whole = |container| u64::from(self.is_idle(container) && self.slots_in(container, ask) > 0);
        match ask.form {
            Form::Packed => self.slots_in(node, ask),
            Form::Spread => self.slots_in(node, ask).min(1),
            Form::Whole => whole(node),
            Form::Sockets => self.of_kind(self.below(node), "socket").into_iter().map(whole).sum(),
        }
    }

    /// The feeder of a node or of another feeder, and how many slots it has power for.
    fn fed(&self, place: Place, ask: &Ask) -> (Place, u64) {
        let feeder = self.site.graph.parents(place, "power").next().unwrap();
        (
            feeder,
            self.free(self.site.graph.children(feeder, "power"), "power")
                .checked_div(ask.watts)
                .unwrap_or(u64::MAX),
        )
    }

    fn fits(&self, ask: &Ask) -> bool {
        let (mut rooms, mut in_all) = (Vec::new(), 0);
        for rack in self.of_kind(self.site.graph.places(), "rack") {
            let nodes = self.of_kind(self.below(rack), "node");
            let (pdu, in_rack) = self.fed(nodes[0], ask);
            in_all = self.fed(pdu, ask).1;
            rooms.push(
                nodes
                    .iter()
                    .map(|&node| self.room_in_node(node, ask))
                    .sum::<u64>()
                    .min(in_rack),
            );
        }
        let room = if ask.in_one_rack {
            rooms.into_iter().max().unwrap()
        } else {
            rooms.into_iter().sum()
        };
        room.min(in_all) >= ask.count
    }
}

fn check_allocation(resources: &ResourceSet, ask: &Ask, blueprint: &Blueprint) {
    assert_eq!(resources.nslots, Some(ask.count as u32));
    assert_eq!(
        held(resources, "power"),
        2 * ask.watts * ask.count,
        "once at a pdu, and once at the panel"
    );
    assert_eq!(
        (held(resources, "core"), held(resources, "gpu")),
        (resources.core_count() as u64, resources.gpu_count() as u64)
    );
    if matches!(ask.form, Form::Spread | Form::Whole) {
        assert_eq!(resources.node_count() as u64, ask.count);
    }
    if ask.form != Form::Whole {
        for (kind, each) in ask.inside() {
            assert_eq!(held(resources, kind), each * ask.count, "{kind}");
        }
    }
    for slot in resources.slots.values().flatten() {
        let sizes: Vec<_> = slot
            .iter()
            .map(|it| [it.ranks.len(), it.children.cores.len(), it.children.gpus.len()])
            .collect();
        assert_eq!(sizes, [[1, ask.cores as usize, ask.gpus as usize]]);
    }
    let rack_of = |rank: Option<u32>| rank.map(|rank| rank / blueprint.nodes);
    assert!(!ask.in_one_rack || rack_of(resources.ranks().first()) == rack_of(resources.ranks().last()));
}

fn blueprints() -> impl Strategy<Value = Blueprint> {
    let sizes = (
        1..=2u32,
        1..=3u32,
        1..=3u32,
        1..=4u32,
        1..=2u32,
        2..9u64,
        (4..20u64, 4..30u64),
    );
    sizes.prop_map(|(racks, nodes, sockets, cores, gpus, gigabytes, watts)| Blueprint {
        racks,
        sockets,
        gpus,
        gigabytes,
        watts,
        cards: true,
        ..Blueprint::flat(nodes, cores)
    })
}

fn steps() -> impl Strategy<Value = Step> {
    let form = prop::sample::select(&[Form::Packed, Form::Packed, Form::Spread, Form::Whole, Form::Sockets][..]);
    let often_none = |most: u64| prop_oneof![Just(0), 1..=most];
    let ask = (
        form,
        1..5u64,
        1..4u64,
        often_none(2),
        often_none(5),
        often_none(3),
        prop::bool::weighted(0.2),
    );
    let ask = ask.prop_map(|(form, count, cores, gpus, gigabytes, watts, in_one_rack)| {
        Step::Submit(Ask {
            form,
            count,
            cores,
            gpus,
            gigabytes,
            watts,
            in_one_rack,
        })
    });
    prop_oneof![8 => ask, 3 => any::<prop::sample::Index>().prop_map(Step::End), 1 => Just(Step::Reload)]
}

proptest! {
    #![proptest_config(seeded(120))]

    #[test]
    fn the_matcher_agrees_with_the_model(
        blueprint in blueprints(),
        match_policy in prop::sample::select(MatchPolicy::ALL),
        steps in prop::collection::vec(steps(), 1..25),
    ) {
        let mut site = blueprint.site_with(SchedSettings { match_policy, match_format: MatchFormat::Graph, ..SchedSettings::default() });
        for step in steps {
            match step {
                Step::Submit(ask) => {
                    let possible = UsageModel::new(&site, [].into_iter()).fits(&ask);
                    let fits = UsageModel::new(&site, site.running.values()).fits(&ask);
                    let Ok(job) = site.try_submit(demand(&ask.text(), 0)) else {
                        prop_assert!(!possible, "{} was refused", ask.text());
                        continue;
                    };
                    prop_assert_eq!(site.runs(job), fits, "{}", ask.text());
                    if fits { check_allocation(&site.running[&job], &ask, &blueprint) } else { site.end(job) }
                }
                Step::End(_) if site.running.is_empty() => {}
                Step::End(index) => site.end(*site.running.keys().nth(index.index(site.running.len())).unwrap()),
                Step::Reload => site.reload(),
            }
        }
        UsageModel::new(&site, site.running.values());
        for &job in site.running.keys() {
site.scheduler.free(job);
}
        prop_assert!(site.fits("slot=1+/rack") && site.scheduler.allocated().is_empty());
    }
}
