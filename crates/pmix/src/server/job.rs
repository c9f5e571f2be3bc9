// SPDX-License-Identifier: MPL-2.0
//! The facts about a job that its tasks get from the server.

use std::ffi::CStr;

use serde::{Deserialize, Serialize};

use super::c_string;
use crate::abi::{Info, InfoArray, Value};

/// A job, as one of its nodes sees it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub namespace: String,
    /// The nodes that have tasks.
    pub nodes: Vec<Node>,
    /// This node's index in `nodes`.
    pub own_index: usize,
    /// The number of programs that the job's tasks run.
    pub program_count: u32,
    /// For each task of this node, which of the programs it runs.
    pub appnums: Vec<u32>,
    /// The effective group of the tasks. libpmix refuses a client that has another.
    pub group: u32,
    /// Whether tasks outnumber processors here, so that one that waits should yield its processor.
    pub is_oversubscribed: bool,
}

/// A node of a job.
#[derive(Debug, Serialize, Deserialize)]
pub struct Node {
    /// It must differ from that of every other node.
    pub name: String,
    /// The ranks of its tasks, in order.
    pub ranks: Vec<u32>,
}

impl Job {
    pub(super) fn own_node(&self) -> &Node {
        &self.nodes[self.own_index]
    }

    pub(super) fn task_count(&self) -> usize {
        self.nodes.iter().map(|node| node.ranks.len()).sum()
    }

    /// Calls `register` with the keys of the job's namespace. The tasks keep their session files in `directory`.
    pub(super) fn with_keys<T>(&self, directory: &CStr, register: impl FnOnce(&mut [Info]) -> T) -> T {
        let own = self.own_node();
        let names: Vec<&str> = self.nodes.iter().map(|node| node.name.as_str()).collect();
        let rank_lists: Vec<String> = self.nodes.iter().map(Node::rank_list).collect();
        let (node_map, rank_map) = (c_string(names.join(",")), c_string(rank_lists.join(";")));
        let (namespace, local_peers) = (c_string(&self.namespace), c_string(own.rank_list()));
        let size = Value::u32(self.task_count() as u32);
        let mut keys = vec![
            Info::new(c"pmix.jobid", Value::string(&namespace)),
            Info::new(c"pmix.job.size", size),
            Info::new(c"pmix.univ.size", size),
            Info::new(c"pmix.max.size", size),
            Info::new(c"pmix.job.napps", Value::u32(self.program_count)),
            Info::new(c"pmix.local.size", Value::u32(own.ranks.len() as u32)),
            Info::new(c"pmix.lpeers", Value::string(&local_peers)),
            Info::new(c"pmix.nmap", Value::string(&node_map)),
            Info::new(c"pmix.pmap", Value::string(&rank_map)),
            Info::new(c"pmix.tmpdir", Value::string(directory)),
            Info::new(c"pmix.nsdir", Value::string(directory)),
            Info::new(c"pmix.tdir.rmclean", Value::bool(true)),
        ];
        // Open MPI takes the presence of this key for true, whatever its value.
        if self.is_oversubscribed {
            keys.push(Info::new(c"pmix.ndosub", Value::bool(true)));
        }
        let task_keys = self.task_keys();
        let arrays: Vec<InfoArray> = task_keys.iter().map(|keys| InfoArray::new(keys)).collect();
        keys.extend(arrays.iter().map(|array| Info::new(c"pmix.pdata", Value::array(array))));
        register(&mut keys)
    }

    /// The keys of each task of this node. With one program there are none, since libpmix works them out from the maps.
    fn task_keys(&self) -> Vec<[Info<'static>; 5]> {
        if self.program_count == 1 {
            return Vec::new();
        }
        let tasks = self.own_node().ranks.iter().zip(&self.appnums).zip(0..=u16::MAX);
        tasks
            .map(|((&rank, &appnum), local_id)| {
                [
                    Info::new(c"pmix.rank", Value::rank(rank)),
                    Info::new(c"pmix.appnum", Value::u32(appnum)),
                    Info::new(c"pmix.lrank", Value::u16(local_id)),
                    Info::new(c"pmix.nrank", Value::u16(local_id)),
                    Info::new(c"pmix.nodeid", Value::u32(self.own_index as u32)),
                ]
            })
            .collect()
    }
}

impl Node {
    /// Such as `2,3`.
    fn rank_list(&self) -> String {
        self.ranks.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
    }
}
