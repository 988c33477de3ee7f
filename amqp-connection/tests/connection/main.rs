//! Tests of connection strings, and of the tap against a peer that each test scripts.

mod credit;
mod lifetime;
mod peer;
mod recorded;
mod requests;
mod sending;
mod settling;
mod strings;
