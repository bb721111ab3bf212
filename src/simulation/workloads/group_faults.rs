//! What can happen to the nodes and links of a cache group.

use std::rc::Rc;

use fastrand::Rng;

use crate::simulation::machine::{Failure, Machine};
use crate::simulation::network;
use crate::simulation::world::World;

pub const LARGEST_SKEW_SECONDS: i64 = 40;

#[derive(Clone, Debug)]
pub enum Fault {
    /// These nodes reach only each other.
    Partition(Vec<usize>),
    /// The first cannot call the second.
    OneWayCut(usize, usize),
    Freeze(usize),
    /// Its host refuses connections, and it comes back with its disk.
    Kill(usize),
    /// Its host is silent, and it is replaced by one with an empty disk.
    Loss(usize),
}

impl Fault {
    pub fn random(nodes: usize, random: &mut Rng) -> Self {
        let node = random.usize(..nodes);
        match random.u8(..6) {
            0 | 1 => Self::Partition(random.choose_multiple(0..nodes, 1 + node % (nodes - 1))),
            2 => Self::OneWayCut(node, (node + random.usize(1..nodes)) % nodes),
            3 => Self::Freeze(node),
            4 => Self::Kill(node),
            _ => Self::Loss(node),
        }
    }

    pub fn begin(&self, world: &World, machines: &[Rc<Machine>]) {
        world.log(|| format!("{self:?} begins"));
        match *self {
            Self::Partition(ref side) => {
                for outside in (0..machines.len()).filter(|node| !side.contains(node)) {
                    for &inside in side {
                        network::cut(inside, outside);
                        network::cut(outside, inside);
                    }
                }
            }
            Self::OneWayCut(from, to) => network::cut(from, to),
            Self::Freeze(node) => machines[node].set_frozen(true),
            Self::Kill(node) => machines[node].kill(),
            Self::Loss(node) => {
                network::set_silent(node, true);
                machines[node].kill();
            }
        }
    }

    pub fn end(&self, world: &World, machines: &[Rc<Machine>], random: &mut Rng) {
        world.log(|| format!("{self:?} ends"));
        match *self {
            Self::Partition(_) | Self::OneWayCut(..) => network::mend_cuts(),
            Self::Freeze(node) => machines[node].set_frozen(false),
            Self::Kill(node) => machines[node].fail(Failure::Crash, random),
            Self::Loss(node) => {
                network::set_silent(node, false);
                machines[node].fail(Failure::Loss, random);
            }
        }
    }
}
