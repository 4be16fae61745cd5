//! Which partition a key belongs to.

/// The partition that Kafka's default partitioner gives `key` among `partition_count`.
pub fn partition_for_key(key: &[u8], partition_count: u32) -> u32 {
    (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff) % partition_count.max(1)
}
