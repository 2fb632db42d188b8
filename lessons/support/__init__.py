"""The models, meters and checks that the lessons share. No technique is in here."""
