"""All that is known of each model beside its graphs."""
