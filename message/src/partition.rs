//! Sequence numbers on a partitioned entity. Their top 16 bits name the partition, and they rise
//! only within each. Any other entity has the one partition 0.

/// The bits of a sequence number that count within its partition.
pub const WITHIN_PARTITION: i64 = (1 << 48) - 1;

/// The lowest sequence number of the same partition.
pub fn partition_of(sequence_number: i64) -> i64 {
    sequence_number & !WITHIN_PARTITION
}
