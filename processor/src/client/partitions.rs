//! What a partitioned entity asks of a request.

use std::collections::BTreeMap;

use servicebus_message::{ReceivedMessage, partition::partition_of};

/// The numbers of each partition, in their order. One request may name only one partition.
pub(crate) fn by_partition(sequence_numbers: &[i64]) -> Vec<Vec<i64>> {
    let mut groups: BTreeMap<i64, Vec<i64>> = BTreeMap::new();
    for &number in sequence_numbers {
        groups.entry(partition_of(number)).or_default().push(number);
    }
    groups.into_values().collect()
}

/// The key that put `input` in its partition. Under duplicate detection, an id is a key too.
pub(crate) fn key_of_partition(input: &ReceivedMessage) -> Option<&str> {
    let is_partitioned = partition_of(input.sequence_number()) != 0;
    input.session_id().or(input.partition_key()).or(input.message_id().filter(|_| is_partitioned))
}
