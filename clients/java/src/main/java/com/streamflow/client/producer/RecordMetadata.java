package com.streamflow.client.producer;

/**
 * Where a record is stored. It is on the broker's disk.
 *
 * @param topic the topic's name
 * @param partition counts from 0
 * @param offset the record's place in the partition
 * @param sizeInBytes the size of the encoded record, without its batch's header
 */
public record RecordMetadata(String topic, int partition, long offset, int sizeInBytes) {}
