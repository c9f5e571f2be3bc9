// SPDX-License-Identifier: MPL-2.0
//! The inventory, and the ways to get one from the configuration or from files.

use std::path::Path;
use std::sync::Arc;

use ferroflux_format::{Hostlist, Idset, Rank};
use ferroflux_resource::{Children, Configured, Graph, MemorySizes, ResourceSet, Shape, Topology};
use ferroflux_sys::inventory::{read_hwloc, read_json};
use ferroflux_wire::Error;
use ferroflux_wire::proto::resource::{InventoryMethod, ReloadResources};

use super::settings::{FakeTable, ResourceSettings};

const DEFAULT_FAKE_CORES: u32 = 64;

/// All the resources of an instance.
#[derive(Clone, PartialEq)]
pub struct InstanceInventory {
    pub resources: Arc<ResourceSet>,
    /// The same nodes, cores and GPUs, with all else that is known of the machine.
    pub graph: Arc<Graph>,
    pub memory: MemorySizes,
    pub method: InventoryMethod,
}

impl InstanceInventory {
    /// Stands in for an inventory that is still being discovered.
    pub fn expected_nodes(resources: ResourceSet) -> Self {
        Self::new(resources, Arc::default(), InventoryMethod::DynamicDiscovery)
    }

    /// The stand-in for an instance that has one broker on each of `hosts`.
    pub fn of_brokers(hosts: &Hostlist) -> Result<Self, Error> {
        let ranks = Idset::below(hosts.len() as u32);
        ResourceSet::uniform(ranks, hosts.clone(), Children::default())
            .map(Self::expected_nodes)
            .map_err(Error::invalid)
    }

    fn new(resources: ResourceSet, graph: Arc<Graph>, method: InventoryMethod) -> Self {
        Self {
            resources: Arc::new(resources),
            memory: MemorySizes::of_graph(&graph),
            graph,
            method,
        }
    }

    /// The inventory whose graph is generated. `describe` gives what is known of a rank's hardware and memory.
    pub fn generated<'a>(
        resources: ResourceSet,
        method: InventoryMethod,
        describe: impl Fn(Rank) -> (Option<&'a Topology>, u64),
    ) -> Self {
        let class = |rank| {
            let (topology, memory) = describe(rank);
            (topology.map(SameTopology), memory)
        };
        let graph = Graph::cluster(&resources, class, |children, (topology, memory)| match topology {
            Some(SameTopology(topology)) => topology.shape(children, *memory),
            None => Shape::flat(children, *memory),
        });
        Self::new(resources, Arc::new(graph), method)
    }

    /// The inventory whose graph is the one in `resources`, if that is whole, and is otherwise generated.
    pub fn given<'a>(
        mut resources: ResourceSet,
        method: InventoryMethod,
        describe: impl Fn(Rank) -> (Option<&'a Topology>, u64),
    ) -> Result<Self, Error> {
        resources.scheduling.take_if(|scheduling| scheduling.is_shorthand());
        let Some(graph) = resources.graph() else {
            return Ok(Self::generated(resources, method, describe));
        };
        let graph = graph.fit(&resources).map_err(Error::invalid)?;
        graph.export_properties(&mut resources);
        if let Some(scheduling) = &mut resources.scheduling {
            Arc::make_mut(scheduling).graph = Some(graph.clone());
        }
        Ok(Self::new(resources, graph, method))
    }

    /// The inventory that the configuration describes, if it describes one. `brokers` has the host of each rank.
    pub fn configured(settings: &ResourceSettings, brokers: &Hostlist) -> Result<Option<Self>, Error> {
        let amended = |mut resources: ResourceSet| {
            if let Some(path) = &settings.table.scheduling {
                resources.scheduling = Some(read_json(path).map_err(|error| at("resource.scheduling", error))?);
            }
            Ok::<_, Error>(resources)
        };
        let ranked = |resources| ranked_as_brokers(amended(resources)?, brokers, settings.listed_brokers);
        let inventory = match (&settings.fake, &settings.table.config, &settings.table.path) {
            (Some(fake), ..) => {
                let (resources, topology) = made_up(fake).map_err(|error| error.context("fake-resources"))?;
                let memory = topology.as_ref().map_or(0, Topology::total_memory);
                Self::given(amended(resources)?, InventoryMethod::Kvs, |_| {
                    (topology.as_ref(), memory)
                })
            }
            (None, Some(entries), _) => {
                let configured = Configured::new(entries).map_err(Error::invalid)?;
                let resources = ranked(configured.resources.clone())?;
                let sizes = configured.memory_in(&resources);
                if resources.whole_graph().is_some() && sizes != MemorySizes::default() {
                    return Err(Error::invalid(
                        "resource.config gives memory beside a graph: put it in the graph",
                    ));
                }
                Self::given(resources, InventoryMethod::Configuration, |rank| (None, sizes.of(rank)))
            }
            (None, None, Some(path)) => {
                let resources = read_resources(path, brokers).map_err(|error| error.context("resource.path"))?;
                Self::given(ranked(resources)?, InventoryMethod::Configuration, |_| (None, 0))
            }
            (None, None, None) => return Ok(None),
        };
        inventory.map(Some)
    }

    /// The inventory that the owner has put in the KVS.
    pub fn supplied(document: &[u8], brokers: &Hostlist) -> Result<Self, Error> {
        let resources = ResourceSet::from_json(document).map_err(Error::invalid)?;
        let beyond = resources.ranks().difference(&Idset::below(brokers.len() as u32));
        if resources.is_empty() || resources.hosts().is_empty() || !beyond.is_empty() {
            return Err(Error::invalid(
                "expected resources with a nodelist, on ranks that have a broker",
            ));
        }
        Self::given(resources, InventoryMethod::Kvs, |_| (None, 0))
    }

    /// The inventory that a `resource.reload` request names.
    pub fn reloaded(request: &ReloadResources, brokers: &Hostlist) -> Result<Self, Error> {
        if request.xml {
            let read = |rank| read_hwloc(&request.path.join(format!("{rank}.xml"))).map_err(Error::invalid);
            let topologies = (0..brokers.len()).map(read).collect::<Result<Vec<_>, _>>()?;
            let mut builder = ResourceSet::builder();
            for ((host, topology), rank) in brokers.iter().zip(&topologies).zip(0..) {
                builder.add(Rank(rank), &host, &topology.children());
            }
            let describe = |rank: Rank| (Some(&topologies[rank.index()]), topologies[rank.index()].total_memory());
            return Ok(Self::generated(builder.finish(), InventoryMethod::Reload, describe));
        }
        let resources = read_resources(&request.path, brokers)?;
        let beyond = resources.ranks().difference(&Idset::below(brokers.len() as u32));
        if !beyond.is_empty() && !request.force {
            return Err(Error::invalid(format_args!(
                "rank {beyond} has no broker; --force allows that"
            )));
        }
        Self::given(resources, InventoryMethod::Reload, |_| (None, 0))
    }
}

/// Compares topologies by address, because hashing one for each node of a large machine is slow.
struct SameTopology<'a>(&'a Topology);

impl PartialEq for SameTopology<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for SameTopology<'_> {}

impl std::hash::Hash for SameTopology<'_> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.0, state);
    }
}

fn at(key: &str, error: impl std::fmt::Display) -> Error {
    Error::invalid(error).context(key)
}

/// Reads an R file. If it has no nodelist, its hosts are those of its graph, or else of the brokers.
fn read_resources(path: &Path, brokers: &Hostlist) -> Result<ResourceSet, Error> {
    let mut resources: ResourceSet = read_json(path).map_err(Error::invalid)?;
    if resources.is_empty() {
        return Err(Error::invalid(format_args!(
            "{}: there are no resources in it",
            path.display()
        )));
    }
    if resources.hosts().is_empty() {
        let host = |rank: Rank| match resources.graph() {
            Some(graph) => Some(graph.pool(graph.node(rank)?.into()).name().into_owned()),
            None => brokers.get(rank.index()),
        };
        let hosts = resources.ranks().ranks().filter_map(host).collect();
        resources
            .set_hosts(hosts)
            .map_err(|error| at(&path.display().to_string(), error))?;
    }
    Ok(resources)
}

/// Gives each host the rank of its broker. Unless that is `required`, a set that names other hosts stays as it is.
fn ranked_as_brokers(resources: ResourceSet, brokers: &Hostlist, required: bool) -> Result<ResourceSet, Error> {
    if resources
        .targets()
        .all(|target| target.host == brokers.get(target.rank.index()))
    {
        return Ok(resources);
    }
    match resources.rerank(brokers) {
        Err(error) if required => Err(at("the inventory does not agree with bootstrap.hosts", error)),
        reranked => Ok(reranked.unwrap_or(resources)),
    }
}

fn made_up(fake: &FakeTable) -> Result<(ResourceSet, Option<Topology>), Error> {
    let topology = fake
        .hwloc_xml_path
        .as_deref()
        .map(read_hwloc)
        .transpose()
        .map_err(Error::invalid)?;
    let children = match &topology {
        Some(_) if fake.cores_per_node.is_some() || fake.gpus_per_node.is_some() => {
            return Err(Error::invalid(
                "hwloc-xml-path can't be used with cores-per-node or gpus-per-node",
            ));
        }
        Some(topology) => topology.children(),
        None => Children {
            cores: Idset::below(fake.cores_per_node.map_or(DEFAULT_FAKE_CORES, u32::from)),
            gpus: Idset::below(fake.gpus_per_node.unwrap_or_default()),
        },
    };
    let ranks = Idset::below(fake.nnodes.get());
    let mut resources = ResourceSet::uniform(ranks.clone(), Hostlist::new(), children).map_err(Error::invalid)?;
    let hosts = format!("{}[{ranks}]", fake.host_prefix.as_deref().unwrap_or("fake"));
    let hosts = hosts.parse().map_err(|error| at("host-prefix", error))?;
    resources.set_hosts(hosts).map_err(|error| at("host-prefix", error))?;
    Ok((resources, topology))
}
