"""The MedCAT concept F1 of captions."""
