"""What the controller and the judge both compute from evidence, so that measuring stops where judging can decide."""
