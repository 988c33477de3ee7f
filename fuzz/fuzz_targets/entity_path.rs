//! Any text is an entity. Unless it is refused and may hide a secret, its path is that text and
//! names the same entity.
#![no_main]

use servicebus_message::Entity;

libfuzzer_sys::fuzz_target!(|path: &str| {
    let entity = Entity::from(path);
    if entity.validate().is_ok() || !path.contains(['=', ':']) {
        assert!(entity.path().eq_ignore_ascii_case(path));
        assert_eq!(Entity::from(entity.path()), entity);
    }
});
