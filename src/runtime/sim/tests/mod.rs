mod disk;
mod executor;

use std::collections::BTreeSet;

use super::Simulation;

/// Everything that `scenario` can lead to, over enough seeds to meet the rare outcomes.
fn outcomes<T: Ord>(scenario: impl Fn(&Simulation) -> T) -> BTreeSet<T> {
    (0..400).map(|seed| scenario(&Simulation::new(seed))).collect()
}
