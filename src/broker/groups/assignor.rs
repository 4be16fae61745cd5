//! Dividing partitions between members: evenly, and moving as few as that allows.

use std::collections::{BTreeSet, VecDeque};

/// One topic, or whatever else has numbered parts to hand out.
#[derive(Debug)]
pub(super) struct Pool {
    /// The members that can take its partitions, by index, in order.
    pub(super) subscribers: Vec<usize>,
    /// For each partition, the member that has it. That need not be a subscriber beforehand.
    pub(super) owners: Vec<Option<usize>>,
}

/// Gives every partition to a subscriber. Afterwards, no member could hand one of its partitions to
/// another that has two fewer.
pub(super) fn assign(pools: &mut [Pool], member_count: usize) {
    let mut loads = vec![0usize; member_count];
    for pool in pools.iter_mut() {
        for owner in &mut pool.owners {
            *owner = owner.filter(|member| pool.subscribers.binary_search(member).is_ok());
            owner.iter().for_each(|&member| loads[member] += 1);
        }
    }

    // Where there is least choice goes first.
    let mut order: Vec<_> = pools.iter_mut().collect();
    order.sort_by_key(|pool| pool.subscribers.len());
    for pool in &mut order {
        let mut by_load = ByLoad::new(&pool.subscribers, &mut loads);
        for owner in pool.owners.iter_mut().filter(|owner| owner.is_none()) {
            *owner = by_load.lightest().inspect(|&member| by_load.change(member, 1));
        }
    }

    let mut holdings = vec![Holdings::new(); member_count];
    for (index, pool) in pools.iter().enumerate() {
        for (partition, owner) in pool.owners.iter().enumerate() {
            owner.iter().for_each(|&member| hold(&mut holdings[member], index, partition));
        }
    }
    while level(pools, &mut loads, &mut holdings) {}
}

/// A member's partitions, by pool. It gives from each pool in turn, so a newcomer gets some of all.
type Holdings = VecDeque<(usize, Vec<usize>)>;

fn hold(holdings: &mut Holdings, pool: usize, partition: usize) {
    match holdings.back_mut().filter(|(last, _)| *last == pool) {
        Some((_, partitions)) => partitions.push(partition),
        None => holdings.push_back((pool, vec![partition])),
    }
}

/// Has the heaviest member give partitions to lighter ones until it cannot, and then the next
/// heaviest. Returns whether any moved.
fn level(pools: &mut [Pool], loads: &mut [usize], holdings: &mut [Holdings]) -> bool {
    let everybody: Vec<_> = (0..loads.len()).collect();
    let (mut by_load, mut moved) = (ByLoad::new(&everybody, loads), false);
    while let (Some(&(load, giver)), Some(lightest)) = (by_load.order.last(), by_load.lightest())
        && load >= by_load.loads[lightest] + 2
    {
        let gift = holdings[giver].iter().enumerate().find_map(|(turn, (pool, _))| {
            let subscribers = pools[*pool].subscribers.iter().copied();
            let taker = subscribers.min_by_key(|&member| by_load.loads[member])?;
            (load >= by_load.loads[taker] + 2).then_some((turn, taker))
        });
        let Some((turn, taker)) = gift else {
            by_load.order.pop_last();
            continue;
        };
        let (pool, mut partitions) = holdings[giver].remove(turn).expect("it was just found");
        let partition = partitions.pop().expect("no holding is empty");
        holdings[giver].extend((!partitions.is_empty()).then_some((pool, partitions)));
        hold(&mut holdings[taker], pool, partition);
        pools[pool].owners[partition] = Some(taker);
        by_load.change(giver, -1);
        by_load.change(taker, 1);
        moved = true;
    }
    moved
}

/// Some members, ordered by how many partitions they have of all pools.
struct ByLoad<'a> {
    order: BTreeSet<(usize, usize)>,
    loads: &'a mut [usize],
}

impl<'a> ByLoad<'a> {
    fn new(members: &[usize], loads: &'a mut [usize]) -> Self {
        Self { order: members.iter().map(|&member| (loads[member], member)).collect(), loads }
    }

    fn lightest(&self) -> Option<usize> {
        self.order.first().map(|&(_, member)| member)
    }

    fn change(&mut self, member: usize, by: isize) {
        let load = &mut self.loads[member];
        self.order.remove(&(*load, member));
        *load = load.saturating_add_signed(by);
        self.order.insert((*load, member));
    }
}
