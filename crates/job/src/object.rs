// SPDX-License-Identifier: MPL-2.0
//! Free-form JSON objects that are changed piece by piece: annotations (RFC 27), memos and jobspec updates (RFC 21).

use serde_json::Value;

/// A JSON object.
pub type Object = serde_json::Map<String, Value>;

/// The most parts that a dotted path may have. It keeps the result of [`set_path`] shallow enough to be parsed again.
const MAX_PATH_DEPTH: usize = 32;

/// A dotted path that cannot be followed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot set {0:?}: each part of the path but the last must name an object or an element of a list")]
pub struct BadPath(String);

/// Merges `update` into `target`: objects merge key by key, `null` removes a key, and anything else replaces it.
pub fn merge(target: &mut Object, update: &Object) {
    for (key, value) in update {
        match value {
            Value::Null => {
                target.remove(key);
            }
            Value::Object(inner_update) => {
                let mut inner = match target.remove(key) {
                    Some(Value::Object(inner)) => inner,
                    _ => Object::new(),
                };
                merge(&mut inner, inner_update);
                if !inner.is_empty() {
                    target.insert(key.clone(), Value::Object(inner));
                }
            }
            _ => {
                target.insert(key.clone(), value.clone());
            }
        }
    }
}

/// Sets the value at a dotted `path`, making the objects that lead to it. A number selects an element of a list.
pub fn set_path(root: &mut Value, path: &str, value: Value) -> Result<(), BadPath> {
    let mut place = root;
    for (depth, part) in path.split('.').enumerate() {
        if place.is_null() {
            *place = Value::Object(Object::new());
        }
        let next = match place {
            _ if part.is_empty() || depth >= MAX_PATH_DEPTH => None,
            Value::Object(object) => Some(object.entry(part).or_insert(Value::Null)),
            Value::Array(list) => part.parse().ok().and_then(|index: usize| list.get_mut(index)),
            _ => None,
        };
        place = next.ok_or_else(|| BadPath(path.to_owned()))?;
    }
    *place = value;
    Ok(())
}

/// Applies the context of a `jobspec-update` event to a jobspec.
pub fn apply_updates(jobspec: &mut Value, updates: &Object) -> Result<(), BadPath> {
    for (path, value) in updates {
        set_path(jobspec, path, value.clone())?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn object(value: Value) -> Object {
        serde_json::from_value(value).unwrap()
    }

    #[test]
    fn merging_follows_rfc_27() {
        let mut target = object(json!({"sched": {"reason": "busy", "t_estimate": 5}, "user": {"a": 1}}));
        merge(
            &mut target,
            &object(json!({"sched": {"reason": null, "summary": "rank0"}, "user": {"a": null}})),
        );
        assert_eq!(target, object(json!({"sched": {"summary": "rank0", "t_estimate": 5}})));
    }

    #[test]
    fn a_path_makes_objects_and_indexes_lists() {
        let mut root = json!({"tasks": [{"slot": "a"}], "version": 1});
        set_path(&mut root, "attributes.system.duration", json!(60)).unwrap();
        set_path(&mut root, "tasks.0.slot", json!("b")).unwrap();
        assert_eq!(
            root,
            json!({"attributes": {"system": {"duration": 60}}, "tasks": [{"slot": "b"}], "version": 1})
        );
        for bad in ["version.major", "tasks.1.slot", "a..b", "", &"a.".repeat(1000)] {
            assert!(set_path(&mut root, bad, json!(0)).is_err(), "{bad}");
        }
    }
}
