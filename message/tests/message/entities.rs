use servicebus_message::{Entity, ErrorKind};

#[test]
fn a_path_and_its_entity_convert_both_ways() {
    let audit = || Entity::subscription("shop/events", "audit");
    let cases = [
        ("orders", Entity::queue("orders")),
        ("shop/orders", Entity::queue("shop/orders")),
        ("orders/$DeadLetterQueue", Entity::queue("orders").dead_letter_queue()),
        ("shop/events/Subscriptions/audit", audit()),
        (
            "shop/events/Subscriptions/audit/$Transfer/$DeadLetterQueue",
            audit().transfer_dead_letter_queue(),
        ),
    ];
    for (path, entity) in cases {
        assert_eq!(entity.path(), path);
        assert_eq!(Entity::from(path), entity);
        assert_eq!(Entity::from(path.to_lowercase()), entity);
    }
}

#[test]
fn a_name_outside_ascii_is_not_split_inside_a_character() {
    for length in 0..20 {
        let name = format!("{}/{}", "é".repeat(length), "日".repeat(length));
        assert_eq!(Entity::from(&name), Entity::queue(name));
    }
}

#[test]
fn an_impossible_name_is_refused_with_its_fault() {
    let cases = [
        (Entity::queue(" "), "is empty"),
        (Entity::queue("q".repeat(261)), "260"),
        (Entity::queue("orders\n"), "control character"),
        (Entity::subscription("events", "s".repeat(51)), "subscription name is longer than 50"),
    ];
    for (entity, fault) in cases {
        let error = entity.validate().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidConfiguration);
        assert!(error.to_string().contains(fault), "{error}");
    }
    Entity::subscription("q".repeat(260), "s".repeat(50)).validate().unwrap();
}
