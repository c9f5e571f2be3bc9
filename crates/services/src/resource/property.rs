// SPDX-License-Identifier: MPL-2.0
//! Adding and removing properties while the instance runs (RFC 28). Doing either twice is not an error.

use std::sync::Arc;

use ferroflux_resource::{Properties, check_property};
use ferroflux_service::Caller;
use ferroflux_wire::Error;
use ferroflux_wire::proto::resource::{Acquired, PropertyAdd, PropertyEvent, PropertyRemove};

use super::admin_state::PropertyChange;
use super::{Cx, ResourceService, journal};

pub fn add(
    service: &mut ResourceService,
    request: PropertyAdd,
    caller: &Caller<PropertyAdd>,
    cx: &mut Cx,
) -> Result<(), Error> {
    service.change_property(PropertyChange::Add, request, cx, journal::answer(caller))
}

pub fn remove(
    service: &mut ResourceService,
    PropertyRemove(request): PropertyRemove,
    caller: &Caller<PropertyRemove>,
    cx: &mut Cx,
) -> Result<(), Error> {
    service.change_property(PropertyChange::Remove, request, cx, journal::answer(caller))
}

impl ResourceService {
    fn change_property(
        &mut self,
        change: PropertyChange,
        PropertyAdd { name, targets }: PropertyAdd,
        cx: &mut Cx,
        then: impl journal::OnCommit,
    ) -> Result<(), Error> {
        check_property(&name).map_err(Error::invalid)?;
        let idset = self.inventory.resolve(&targets)?;
        self.admin_state.change_property(change, &name, &idset);
        self.admin_state
            .apply_properties(Arc::make_mut(&mut self.inventory.resources));

        let offered = idset.intersection(&self.offered());
        if !offered.is_empty() {
            let properties = Properties::from([(name.clone(), offered)]);
            let update = match change {
                PropertyChange::Add => Acquired {
                    property_add: properties,
                    ..Acquired::default()
                },
                PropertyChange::Remove => Acquired {
                    property_remove: properties,
                    ..Acquired::default()
                },
            };
            self.announce_change(update, cx);
        }
        let resources = &self.inventory.resources;
        let event = PropertyEvent {
            property: name,
            nodelist: resources.hosts_of(&idset),
            idset,
        };
        let entry = self.journal.post(change.event(), &event, resources, cx);
        self.journal.commit(&entry, None, cx, then);
        Ok(())
    }
}
