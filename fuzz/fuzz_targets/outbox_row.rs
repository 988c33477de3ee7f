//! Any bytes in an outbox's row are refused, or are messages that can be stored again.
#![no_main]

use servicebus_outbox::stored::{decode, encode};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(effects) = decode(bytes.to_vec().into()) else {
        return;
    };
    if let Ok(encoded) = encode(&effects.sends, effects.session_state.as_ref()) {
        let again = decode(encoded.into()).expect("what was stored can be read");
        assert_eq!(again.session_state, effects.session_state);
        assert_eq!(again.sends.len(), effects.sends.len());
        for ((_, again), (_, first)) in again.sends.iter().zip(&effects.sends) {
            assert_eq!(again.message_id(), first.message_id());
            assert_eq!(again.body().bytes().ok(), first.body().bytes().ok());
        }
    }
});
